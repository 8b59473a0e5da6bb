"""The real Ray Serve server that all end-to-end tests share, and the browser."""

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.adapters import save_adapter
from tests.support.http import Api
from tests.support.local import local_server
from tests.support.models import GPT2, SMOL, tiny_model
from tests.support.page import CHROMIUM, PATIENCE_MS, QUIET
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
    talker = save_talker(tmp_path_factory.mktemp("talker"))
    models = [
        common | {"model": GPT2},
        common | {"model": SMOL, "max_model_len": 2048},
        common | {"model": tiny_folder} | tiny,
        common | {"model": talker, "served_model_name": "talker"},
    ]
    path = tmp_path_factory.mktemp("server") / "config.yaml"
    config = write_config(path, models=models, temper_prompt_logprobs=True)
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
    with local_server(
        GPT2, model_settings={"threads": 1}, enable_tokenizer_info_endpoint=True
    ) as api:
        yield Api(api.url)


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@pytest.fixture
def visit(browser, server):
    """Opens a view. No test may cause a script error, break the page's policy or leave the host."""
    problems, contexts = [], []

    def visit(view, model=None, url=server.url, **options):
        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        page.set_default_timeout(PATIENCE_MS)
        page.on("pageerror", problems.append)
        page.on("dialog", problems.append)
        page.on("console", lambda m: "Failed to load" in m.text or problems.append(m.text))
        page.on("request", lambda r: r.url.startswith(url) or problems.append(r.url))
        page.goto(url)
        page.locator("#model").select_option(model, index=None if model else 0)
        page.get_by_role("link", name=view).click()
        return page.get_by_role("region", name=view)

    yield visit
    for context in contexts:
        context.close()
    assert not problems
