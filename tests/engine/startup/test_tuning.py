"""Each accelerated part is checked at start-up, falls back by itself, and says so."""

import os
from dataclasses import replace

import numpy as np
import pytest
import torch

from logprobe.cli import create_parser, read_arguments
from logprobe_workers.engine.kernels.program import AttentionRule
from logprobe_workers.engine.kernels.reference.attention import ReferenceAttention
from logprobe_workers.engine.kernels.reference.draw import draw
from logprobe_workers.engine.kernels.reference.summary import summarise
from logprobe_workers.engine.kernels.slot_table import SlotTable
from logprobe_workers.engine.startup import hardware
from logprobe_workers.engine.startup.parts import Part
from logprobe_workers.engine.startup.selection import build_runner
from logprobe_workers.messages.options import PartName
from tests.support.bench import Bench, assert_reports_match, job
from tests.support.fake_gpu import fake_gpu, only
from tests.support.families import PACKED, PLAIN, WINDOW, family_model
from tests.support.oracle import token_logprobs

ECHO = job(list(range(300, 330)), max_tokens=3, top_k=2)


def assert_exact(runner, name="llama"):
    assert runner.kind == "packed"
    assert_reports_match(Bench(runner).run(ECHO), ECHO, family_model(name))


def with_stand_in(name, checked=True, **changes):
    """One part does other work; joined projections stand for the sound ones beside it."""
    own = only(fake_gpu(), name, "joined-projections")
    check = {} if checked else {"check": None}
    parts = [
        replace(x, changes=lambda: changes, **check) if x.name == name else x for x in own.parts
    ]
    return replace(own, parts=tuple(parts))


class Unscaled(ReferenceAttention):
    def __call__(self, layer, *others):
        return super().__call__(replace(layer, rule=AttentionRule(1.0)), *others)


def biased_summary(logits, count):
    rows, best, ids = summarise(logits, count)
    return replace(rows, log_sums=rows.log_sums + 1e-4), best, ids


def changed_draw(**settings):
    def changed(logits, own, *others):
        own = own.copy()
        own[list(settings)] = tuple(settings.values())
        return draw(logits, own, *others)

    return changed


@pytest.mark.parametrize(
    ("name", "checked", "changes", "words"),
    [
        ("attention", True, {"attention": Unscaled}, "it differs from PyTorch's attention"),
        ("attention", False, {"attention": Unscaled}, "its logprobs differ"),
        ("head", True, {"summarise": biased_summary}, "its best tokens or their logprobs differ"),
        ("sampler", True, {"draw": changed_draw(min_p=0)}, "its probabilities differ"),
        ("sampler", True, {"draw": changed_draw(sample=0)}, "its seeded draws differ"),
    ],
)
def test_a_wrong_part_alone_is_left_out(caplog, name, checked, changes, words):
    runner = build_runner(family_model("llama"), WINDOW, with_stand_in(name, checked, **changes))
    assert f"(joined-projections); {name} failed: {words}" in runner.reason
    assert f"The engine runs without {name}" in caplog.text
    assert_exact(runner)


def test_a_later_part_is_left_out_without_loading_the_weights_again():
    def fail(_):
        raise ValueError("wrong")

    late = Part("overlap", check_last=fail)
    own = replace(hardware.cpu(), parts=(*hardware.cpu().parts, late))
    runner = build_runner(family_model("llama"), WINDOW, own)
    assert runner.reason.endswith("head, sampler); overlap failed: ValueError: wrong")
    assert runner.varies_because is None
    assert_exact(runner)


def test_overlap_that_feeds_the_wrong_token_is_left_out(monkeypatch):
    append = SlotTable.append
    monkeypatch.setattr(
        SlotTable, "append", lambda table, ids, *rest: append(table, ids.abs(), *rest)
    )
    runner = build_runner(family_model("llama"), WINDOW, only(fake_gpu(), "overlap"))
    assert "; overlap failed: it generates other numbers" in runner.reason
    assert_exact(runner)


def test_without_triton_the_other_parts_remain():
    # Outside its interpreter, Triton cannot launch on a CPU.
    runner = build_runner(family_model("gemma2"), WINDOW, fake_gpu().without("split-products"))
    assert "(joined-projections, overlap); attention failed: " in runner.reason
    assert_exact(runner, "gemma2")


def test_every_part_has_a_switch():
    names = {part.name for own in (fake_gpu(), hardware.cpu()) for part in own.parts}
    assert names | {"native-layers", "amx"} == set(PartName.__args__)
    parsed = create_parser().parse_args(["serve", "--without", "graphs", "head"])
    assert read_arguments(parsed)[0].models[0].options().without == ["graphs", "head"]


@pytest.mark.parametrize("chosen", [{}, {"TRITON_CACHE_DIR": "/chosen"}])
def test_compiled_code_is_kept_in_our_folder(monkeypatch, tmp_path, chosen):
    monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": str(tmp_path)} | chosen)
    hardware._keep_compiled_code()
    expected = "/chosen" if chosen else str(tmp_path / "logprobe/triton")
    assert os.environ["TRITON_CACHE_DIR"] == expected


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", PACKED | PLAIN)
def test_half_precision_is_closer_to_float32_than_transformers_own(name, dtype):
    own = hardware.cpu().without("amx").in_precision(dtype)  # so that every CPU rounds alike
    runner = build_runner(family_model(name).to(dtype), WINDOW, own)
    assert runner.kind == ("packed" if name in PACKED else "plain"), runner.reason
    assert "failed" not in runner.reason
    assert "cache is not usable" not in runner.reason
    [report], model = Bench(runner).run(ECHO), family_model(name)
    for weight in model.parameters():  # and not the buffers, as `from_pretrained` does it
        weight.data = weight.to(dtype)
    theirs = token_logprobs(model, ECHO.prompts[0])
    exact = token_logprobs(model.float(), ECHO.prompts[0])
    assert np.median(abs(report.scored["logprobs"] - exact)) < np.median(abs(theirs - exact))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_small_fault_shows_in_half_precision(dtype):
    class Overscaled(ReferenceAttention):
        def __call__(self, layer, *others):
            rule = AttentionRule(layer.rule.scale * 1.01)
            return super().__call__(replace(layer, rule=rule), *others)

    faulty = with_stand_in("attention", checked=False, attention=Overscaled)
    runner = build_runner(family_model("llama").to(dtype), WINDOW, faulty.in_precision(dtype))
    assert "attention failed: its logprobs differ" in runner.reason
