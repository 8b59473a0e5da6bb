"""The browser that all tests of the page share. Playwright keeps an event loop running in the
tests' thread, so it ends with this package."""

import itertools
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.page import CHROMIUM, DESKTOP, PATIENCE_MS, QUIET

_visits = itertools.count()
_origins = {"data:", "file:"}  # and the servers so far: the last test's page is still open at first
# A page saves its state as it is left, so only the next visit's can clear that.
START_AFRESH = """if (location.search && location.search !== sessionStorage.visit) {
    sessionStorage.clear();
    sessionStorage.visit = location.search;
}"""


@pytest.fixture(scope="package")
def browser():
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@pytest.fixture(scope="package")
def tab(browser):
    """Tests take it over from each other, since a new one costs as much as most tests."""
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    context.set_default_timeout(PATIENCE_MS)
    context.add_init_script(START_AFRESH)
    # It draws the seed of a chat that names none. This is Park and Miller's generator.
    context.add_init_script(
        "{ let n = 16807; Math.random = () => (n = n * 48271 % 2147483647) / 2147483647 }"
    )
    return context.new_page()


@pytest.fixture
def visit(tab, server):
    """Opens a view. No test may cause a script error, break the page's policy or leave the host.
    With `model=False` it does not wait for the models to be listed."""
    problems = []

    def visit(view, model=None, url=server.url, viewport=DESKTOP, color_scheme="light"):
        cleanup.close()  # a test's second visit starts afresh too
        _origins.add(f"{url}/")
        listeners = {
            "pageerror": lambda error: problems.append(error),
            "dialog": lambda dialog: problems.append(dialog),
            "console": lambda m: "Failed to load" in m.text or problems.append(m.text),
            "request": lambda r: r.url.startswith(tuple(_origins)) or problems.append(r.url),
        }
        for event, listener in listeners.items():
            tab.on(event, listener)
            cleanup.callback(tab.remove_listener, event, listener)
        cleanup.callback(tab.unroute_all, behavior="ignoreErrors")
        tab.set_viewport_size(viewport)
        tab.emulate_media(color_scheme=color_scheme)
        # Without a query of its own, only the fragment would change, and nothing would load.
        tab.goto(f"{url}/?{next(_visits)}#{view.lower()}")
        if model is not False:
            tab.locator("#model").select_option(model, index=None if model else 0)
        return tab.locator(f"section[aria-label={view}]")

    with ExitStack() as cleanup:
        yield visit
    assert not problems
