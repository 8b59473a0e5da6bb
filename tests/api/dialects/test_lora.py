import gc
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest

from logprobe_workers.messages.errors import StartupError
from tests.support.adapters import save_adapter
from tests.support.http import Api
from tests.support.local import local_server
from tests.support.models import tiny_model
from tests.support.oracle import assert_close, token_logprobs
from tests.support.serving import held_steps

IDS = [1, 300, 301, 302, 303]
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def merged(root):
    return {name: save_adapter(tiny_model(), root / name, seed) for seed, name in enumerate("ab")}


@pytest.fixture(scope="module")
def api(tiny_folder, root, merged):
    own = {"lora_modules": [f"fixed={root / 'a'}"], "max_idle_loras": 0}
    own["rerank_tokens"] = [" No", " Yes"]
    with local_server(tiny_folder, model_settings=own, lora_root=str(root), max_loras=2) as api:
        yield api


def scores(api, name):
    return api.post("/v1/logprobs", model=name, sequences=[{"ids": IDS}])["logprobs"]


def change(api, path, **fields):
    response = api.send(path, **fields)
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/plain")


def names(api):
    return [card["id"] for card in api.http.get("/v1/models").json()["data"]]


def test_the_list_has_adapters_last(api):
    base, adapter = api.http.get("/v1/models").json()["data"]
    assert (base["id"], adapter["id"], adapter["parent"]) == (api.model, "fixed", api.model)
    assert api.http.get("/v1/models/fixed").json() == adapter
    assert api.http.get("/props?model=fixed").json()["model_alias"] == "fixed"


TALK = [{"role": "user", "content": "owl"}]
SGLANG = {"return_logprob": True, "sampling_params": {"max_new_tokens": 1, "temperature": 0}}
QUESTION = {"type": "predicate", "name": "q", "instructions": "on?"}
ROUTES = {
    "/v1/completions": {"prompt": IDS, "max_tokens": 1, "temperature": 0, "logprobs": 1},
    "/v1/chat/completions": {"messages": TALK, "max_tokens": 1, "seed": 0, "logprobs": True},
    "/v1/choices": {"prompt": "The", "choices": [" owl"]},
    "/v1/decisions": {"input": "owl", "questions": [QUESTION]},
    "/v1/score": {"text_1": "a", "text_2": "b", "instruction": "c", "use_activation": False},
    "/completion": {"prompt": IDS, "n_predict": 1, "n_probs": 1, "seed": 0},
    "/generate": {"input_ids": IDS} | SGLANG,
    "/": {"inputs": "The", "parameters": {"details": True, "max_new_tokens": 1}},
    "/inference/v1/generate": {
        "token_ids": IDS,
        "sampling_params": {"max_tokens": 1, "logprobs": 0, "seed": 0},
    },
}


def floats(value):
    if isinstance(value, dict):
        value = [own for name, own in value.items() if name != "timings"]
    if isinstance(value, list):
        return [number for own in value for number in floats(own)]
    return [value] if isinstance(value, float) else []


def test_every_route_gives_the_merged_model_s_numbers(api, merged, tiny_folder, tmp_path):
    shutil.copytree(tiny_folder, tmp_path, dirs_exist_ok=True)
    merged["a"].save_pretrained(tmp_path)
    with local_server(str(tmp_path), model_settings={"rerank_tokens": [" No", " Yes"]}) as whole:
        for path, fields in ROUTES.items():
            expected = floats(whole.post(path, **fields))
            assert floats(api.post(path, **fields | {"model": None})) != pytest.approx(
                expected, abs=1e-3
            )
            assert_close(floats(api.post(path, model="fixed", **fields)), expected)
        fields = ROUTES["/generate"]
        expected = floats(whole.post("/generate", **fields))
    assert_close(floats(api.post("/generate", lora_path="fixed", **fields)), expected)


def test_loading_replacing_and_unloading(api, root, merged):
    def fingerprint(name):
        return api.post("/v1/completions", model=name, prompt=IDS)["system_fingerprint"]

    shutil.copytree(root / "a", root / "step")
    change(api, LOAD, lora_name="step", lora_path="step")
    shutil.copytree(root / "b", root / "step", dirs_exist_ok=True)
    assert_close(scores(api, "step"), token_logprobs(merged["a"], IDS))
    first = fingerprint("step")
    assert "load_inplace" in api.refusal(LOAD, lora_name="step", lora_path="step")["message"]
    change(api, LOAD, lora_name="step", lora_path=str(root / "step"), load_inplace=True)
    shutil.rmtree(root / "step")
    assert_close(scores(api, "step"), token_logprobs(merged["b"], IDS))
    assert len({first, fingerprint("step"), fingerprint(None)}) == 3
    change(api, UNLOAD, lora_name="step")
    assert api.refusal(UNLOAD, 404, lora_name="step")["param"] == "lora_name"
    assert (
        api.refusal("/v1/completions", 404, model="step", prompt="a")["code"] == "model_not_found"
    )
    assert_close(scores(api, None), token_logprobs(tiny_model(), IDS))


@pytest.mark.filterwarnings("ignore:.*unexpected adapter keys")
def test_a_narrower_config_is_another_adapter(api, root):
    path = shutil.copytree(root / "a", root / "narrow") / "adapter_config.json"
    config = json.loads(path.read_text())
    found = []
    for targets in (["q_proj", "v_proj"], ["v_proj", "q_proj"], ["q_proj"]):
        path.write_text(json.dumps(config | {"target_modules": targets}))
        change(api, LOAD, lora_name="narrow", lora_path="narrow", load_inplace=True)
        expected = peft.PeftModel.from_pretrained(tiny_model(), path.parent).merge_and_unload()
        reply = api.post("/v1/logprobs", model="narrow", sequences=[{"ids": IDS}])
        assert_close(reply["logprobs"], token_logprobs(expected, IDS))
        found.append(reply["system_fingerprint"])
    change(api, UNLOAD, lora_name="narrow")
    assert found[0] == found[1] != found[2]


def test_the_limit_on_adapters_lets_one_be_replaced(api):
    change(api, LOAD, lora_name="second", lora_path="a")
    assert "--max-loras" in api.refusal(LOAD, lora_name="third", lora_path="a")["message"]
    change(api, LOAD, lora_name="second", lora_path="b", load_inplace=True)
    assert names(api) == [api.model, "fixed", "second"]
    change(api, UNLOAD, lora_name="second")


def test_a_running_request_keeps_its_weights_and_they_go_afterwards(api, merged):
    def stored():
        gc.collect()
        api.send(UNLOAD, lora_name="none")  # any change sweeps
        return len({key.split("/")[2] for key in api.registry._store.keys("/weights/")})

    scores(api, None)  # an engine in this process still refers to its latest job
    before = stored()
    change(api, LOAD, lora_name="brief", lora_path="a")
    fields = {"max_tokens": 6, "logprobs": 0, "return_token_ids": True, "ignore_eos": True}
    with ThreadPoolExecutor() as pool:
        with held_steps(api.workers.engine, after=2) as wait:
            running = pool.submit(Api(api.url, "brief").complete, IDS, **fields)
            wait()
            change(api, LOAD, lora_name="brief", lora_path="b", load_inplace=True)
            change(api, UNLOAD, lora_name="brief")
            assert stored() == before + 1
        choice = running.result()
    expected = token_logprobs(merged["a"], IDS + choice["token_ids"])[-6:]
    assert_close(choice["logprobs"]["token_logprobs"], expected)
    scores(api, None)
    assert stored() == before


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"bias": "all"}, "bias"),
        ({"lora_bias": True}, "lora_bias"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"trainable_token_indices": [5]}, "trainable_token_indices"),
        ({"rank_pattern": {"q_proj": 2}}, "shape"),
        ({"rank_pattern": {"q_proj": 0}}, "rank_pattern"),
        ({"rank_pattern": ["q_proj"]}, "rank_pattern"),
        ({"alpha_pattern": {"(": 2}}, "alpha_pattern"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"target_modules": None}, "target_modules"),
        ({"target_modules": "("}, "target_modules"),
        ({"exclude_modules": [1]}, "exclude_modules"),
        ({"target_modules": ".*", "layers_to_transform": 0}, "layers_to_transform"),
        ({"target_modules": ["nothing"]}, "changes no layer"),
        ({"r": 8}, "shape"),
        ({"r": "4"}, "`r`"),
        ({"lora_alpha": None}, "lora_alpha"),
        ("{", "adapter_config.json"),
        ("[]", "adapter_config.json"),
        (None, "unreadable"),
    ],
)
def test_a_failed_load_changes_nothing(api, root, merged, config, words):
    shutil.copytree(root / "b", root / "bad", dirs_exist_ok=True)
    path = root / "bad" / "adapter_config.json"
    if config is None:
        weights = path.with_name("adapter_model.safetensors")
        weights.write_bytes(weights.read_bytes()[:-9])
    elif isinstance(config, str):
        path.write_text(config)
    else:
        path.write_text(json.dumps(json.loads(path.read_text()) | config))
    for name in ("fixed", "new"):
        error = api.refusal(LOAD, lora_name=name, lora_path="bad", load_inplace=True)
        assert (error["param"], words in error["message"]) == ("lora_path", True)
    assert names(api) == [api.model, "fixed"]
    assert_close(scores(api, "fixed"), token_logprobs(merged["a"], IDS))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_an_editor_may_save_it(api, root, merged, encoding):
    shutil.copytree(root / "b", root / encoding)
    path = root / encoding / "adapter_config.json"
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    change(api, LOAD, lora_name="edited", lora_path=encoding)
    assert_close(scores(api, "edited"), token_logprobs(merged["b"], IDS))
    change(api, UNLOAD, lora_name="edited")


def test_a_path_stays_under_the_root(api, root, tmp_path):
    outside = shutil.copytree(root / "a", tmp_path / "outside")
    (root / "link").symlink_to(outside)
    (root / "files").mkdir()
    for file in outside.iterdir():
        (root / "files" / file.name).symlink_to(file)
    for path in (str(outside), f"../{tmp_path.name}/outside", "link", "files", "../nothing"):
        assert "outside" in api.refusal(LOAD, lora_name="x", lora_path=path)["message"]
    for path in ("nothing", "a\0b", "x" * 4000, "a/adapter_config.json"):
        assert api.refusal(LOAD, lora_name="x", lora_path=path)["param"] == "lora_path"
    assert api.refusal(LOAD, lora_name=api.model, lora_path="a")["param"] == "lora_name"


def test_without_a_root_nothing_can_be_loaded(local):
    for path in (LOAD, UNLOAD):
        local.refusal(path, 404, lora_name="x", lora_path="a")


def test_a_bad_module_fails_the_start(tiny_folder):
    with (
        pytest.raises(StartupError, match=r"x=nowhere.*adapter_config"),
        local_server(tiny_folder, model_settings={"lora_modules": ["x=nowhere"]}),
    ):
        pass


def test_sglang_s_adapter_and_its_base_must_both_exist(api):
    fields = ROUTES["/generate"]
    assert api.refusal("/generate", 404, lora_path="x", **fields)["param"] == "lora_path"
    assert api.refusal("/generate", 404, model="x", lora_path="fixed", **fields)["param"] == "model"
