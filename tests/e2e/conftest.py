"""The real Ray Serve server that all end-to-end tests share, and the browser."""

from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.adapters import save_adapter
from tests.support.http import Api
from tests.support.local import local_server
from tests.support.models import GPT2, SMOL, tiny_model
from tests.support.page import CHROMIUM, DESKTOP, PATIENCE_MS, QUIET, open_view
from tests.support.seeing import seeing_folder
from tests.support.server import running, write_config
from tests.support.talkers import save_talker


@pytest.fixture(scope="package")
def adapter(tmp_path_factory):
    """Its folder, and the tiny model with it merged."""
    folder = tmp_path_factory.mktemp("adapter")
    return folder, save_adapter(tiny_model(), folder)


@pytest.fixture(scope="package")
def server(forks, tiny_folder, adapter, tmp_path_factory):
    common = {"device": "cpu", "cache_slots": 4096}
    tiny = {"served_model_name": "tiny", "lora_modules": [f"tuned={adapter[0]}"]}
    tiny["weight_updates"] = True
    talker = save_talker(tmp_path_factory.mktemp("talker"))
    models = [
        common | {"model": GPT2},
        common | {"model": SMOL, "max_model_len": 2048},
        common | {"model": tiny_folder} | tiny,
        common | {"model": talker, "served_model_name": "talker"},
        common | {"model": seeing_folder("smolvlm"), "served_model_name": "seeing"},
    ]
    path = tmp_path_factory.mktemp("server") / "config.yaml"
    # No engine or tokenizer fails here, so they need not spend their time on health checks.
    names = [f"{kind}-{index}" for kind in ("tokenizer", "engine") for index in range(len(models))]
    calm = [{"name": name, "health_check_period_s": 60} for name in names]
    own = {"temper_prompt_logprobs": True, "lora_root": str(adapter[0])}
    config = write_config(path, calm, models=models, **own)
    with running("--config", config) as server:
        yield server


@pytest.fixture(scope="package")
def gpt2(server):
    return Api(server.url, GPT2)


@pytest.fixture(scope="package")
def smol(server):
    return Api(server.url, SMOL)


@pytest.fixture(scope="package")
def tiny(server):
    return Api(server.url, "tiny")


@pytest.fixture(scope="package")
def only_gpt2():
    """A server in this process, for clients that name no model: TGI's and two of lm-eval's."""
    with local_server(GPT2, enable_tokenizer_info_endpoint=True) as api:
        yield Api(api.url)


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@pytest.fixture(scope="module")
def tab(browser):
    """Tests take it over from each other, since a new one costs as much as most tests."""
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    context.set_default_timeout(PATIENCE_MS)
    # The page saves its state as it is left, so only the next one can clear that.
    context.add_init_script("if (name === 'used') { name = ''; sessionStorage.clear() }")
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
        listeners = {
            "pageerror": lambda error: problems.append(error),
            "dialog": lambda dialog: problems.append(dialog),
            "console": lambda m: "Failed to load" in m.text or problems.append(m.text),
            "request": lambda r: (
                r.url.startswith((url, "data:", "file:")) or problems.append(r.url)
            ),
        }
        for event, listener in listeners.items():
            tab.on(event, listener)
            cleanup.callback(tab.remove_listener, event, listener)
        cleanup.callback(tab.unroute_all, behavior="ignoreErrors")
        cleanup.callback(tab.evaluate, "() => { name = 'used' }")
        tab.set_viewport_size(viewport)
        tab.emulate_media(color_scheme=color_scheme)
        tab.goto(url)
        if model is not False:
            tab.locator("#model").select_option(model, index=None if model else 0)
        return open_view(tab, view)

    with ExitStack() as cleanup:
        yield visit
    assert not problems
