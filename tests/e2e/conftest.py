"""One real Ray Serve server for all end-to-end tests."""

import pytest

from tests.support.http import Api
from tests.support.models import GPT2, SMOL
from tests.support.server import running, write_config


@pytest.fixture(scope="package")
def server(tiny_folder, tmp_path_factory):
    common = {"device": "cpu", "cache_slots": 4096}
    models = [
        common | {"model": GPT2},
        common | {"model": SMOL, "max_model_len": 2048},
        common | {"model": tiny_folder, "served_model_name": "tiny"},
    ]
    config = write_config(tmp_path_factory.mktemp("server") / "config.yaml", models=models)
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
