"""The real Ray Serve server that all end-to-end tests share."""

import pytest

from tests.support.adapters import save_adapter
from tests.support.http import Api
from tests.support.local import local_server
from tests.support.models import GPT2, SMOL, tiny_model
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
