"""Hooks with which nothing is skipped in CI, except a test that is marked as needing a GPU."""

import os

import pytest


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU, and is skipped without one, even in CI")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


# Outermost, so that each sees the report as all other plugins have left it.
@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    return report if item.get_closest_marker("gpu") else _fail_if_skipped(report)


def _fail_if_skipped(report):
    # pytest reports an expected failure as skipped too.
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("CI") == "true":
        path, line, reason = report.longrepr
        report.outcome = "failed"
        report.longrepr = f"In CI only tests marked `gpu` may skip. {reason} ({path}:{line})"
    return report
