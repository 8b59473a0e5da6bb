"""Every dialect's way to update the weights and to pause, and all that an update may get wrong."""

import asyncio
import errno
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import save, save_file

import logprobe
from logprobe import updating
from logprobe_workers.messages import weights
from logprobe_workers.messages.adapters import MemoryStore
from serve_app.api.planning.weight_registry import WeightRegistry
from tests.support.adapters import load_trained, save_adapter, save_trained
from tests.support.http import Api
from tests.support.local import local_server
from tests.support.models import save_tiny_model, sentencepiece_tokenizer, tiny_model
from tests.support.oracle import assert_close, token_logprobs
from tests.support.quantized import CHECKPOINTS, save_quantized
from tests.support.server import wait_until
from tests.support.serving import held_steps
from tests.support.trainer import PROMPT, GlooTrainer, assert_serves, trained

TIED = {"tie_word_embeddings": True}
NORM, QUERY = "model.norm.weight", "model.layers.1.self_attn.q_proj.weight"
LONG = {"max_tokens": 40, "ignore_eos": True, "seed": 1, "logprobs": 0}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("weights")


@pytest.fixture(scope="module")
def server(root):
    folder = save_tiny_model(root / "base", **TIED)
    entry = {"weight_updates": True, "step_tokens": 8}
    own = {"weights_root": str(root), "max_backlog_requests": 3, "max_bucket_bytes": 1 << 20}
    with local_server(folder, model_settings=entry, **own) as api:
        yield api


@pytest.fixture(scope="module")
def client(server):
    with logprobe.connect(server.url) as model:
        yield model


@pytest.fixture
def base():
    return tiny_model(**TIED)


@pytest.fixture
def api(server, client, base):
    client.update_weights(base, "base")
    yield server
    server.post("/resume")


@contextmanager
def interrupted(api, steps, path, **fields):
    """Yields a request's future, while the engine is paused after that many of its steps."""
    engine, is_told = api.workers.engine, threading.Event()
    versions, before = engine._versions, engine._versions._state.number

    def between_steps(work):
        done = engine._between_steps(work)
        if work.args[-1].number > before:  # and not a late look at an earlier pause
            is_told.set()
        return done

    with ThreadPoolExecutor(2) as pool, patch.object(versions, "_between_steps", between_steps):
        with held_steps(engine, steps - 1) as wait_until_held:
            reply = pool.submit(api.send, path, **fields)
            wait_until_held()
            pausing = pool.submit(api.http.post, "/pause", params={"mode": "keep"})
            assert is_told.wait(120)
        assert pausing.result().json() == {"status": "paused"}
        try:
            yield reply
        finally:
            api.post("/resume")


def test_without_the_flag_there_is_no_such_route(local):
    for path in ("/v1/weights", "/update_weights", "/pause", "/update_weights_from_disk"):
        assert local.send(path).status_code == 404
    assert "weight_versions" not in local.complete(PROMPT, max_tokens=1)
    with logprobe.connect(local.url) as model, pytest.raises(logprobe.LogprobeError, match="--we"):
        model.update_weights(tiny_model())


def test_the_fingerprint_follows_the_contents_by_any_route(api, client, base, root, monkeypatch):
    before, later = assert_serves(api, base), trained(base, 1)
    later.save_pretrained(root / "sharded", max_shard_size="20KB")
    monkeypatch.setattr(updating, "BUCKET_BYTES", 10_000)  # the embeddings go in pieces
    monkeypatch.setattr(weights.WeightLog, "part_bytes", property(lambda _: 4096))
    ways = [
        lambda: client.update_weights(later),
        lambda: client.update_weights(later.state_dict()),
        lambda: client.update_weights(root / "sharded"),
        lambda: api.post("/update_weights_from_disk", model_path="sharded"),
        lambda: api.post("/update_weights", weight_dir=str(root / "sharded")),
    ]
    fingerprints = set()
    for way in ways:
        way()
        fingerprints.add(assert_serves(api, later))
        client.update_weights(base)
        assert assert_serves(api, base) == before == client.fingerprint
    assert len(fingerprints - {before}) == len(fingerprints) == 1


def test_versions_are_named_in_each_dialect(api, client, base):
    assert client.update_weights({NORM: torch.ones(32)}, version=17) == "17"
    span = [{"version": "17", "start": 0, "end": 3}]
    three = {"max_tokens": 3, "ignore_eos": True}
    assert api.complete(PROMPT, **three)["weight_versions"] == span
    assert api.chat("Snow is", **three)["weight_versions"] == span
    assert client.generate(PROMPT, **three)[0].weight_versions == span
    reply = api.post("/inference/v1/generate", token_ids=PROMPT, sampling_params=three)
    assert reply["choices"][0]["weight_versions"] == span
    for tokens in (0, 2):
        reply = api.post("/generate", input_ids=PROMPT, sampling_params={"max_new_tokens": tokens})
        assert reply["meta_info"]["weight_version"] == "17"
    assert api.http.get("/v1/models").json()["data"][0]["weight_version"] == "17"
    assert int(client.update_weights(base)) + 1 == int(client.update_weights(base))


def test_a_client_follows_another_s_update(api, client, base):
    with logprobe.connect(api.url) as reader:
        before = reader.score("Snow is white").log_likelihood
        client.update_weights(trained(base, 1))
        assert reader.score("Snow is white").log_likelihood != before
        assert reader.fingerprint == client.fingerprint


def test_a_client_s_run_is_not_split_by_its_own_update(api, base):
    async def post(path, **fields):
        async with one_at_a_time:
            reply = await usual(path, **fields)
            await updating.send_weights(model._connection, trained(base, 1).state_dict(), None)
            return reply

    with logprobe.connect(api.url, batch_size=1) as model:
        one_at_a_time, usual = asyncio.Lock(), model._connection.post
        model._connection.post = post
        with pytest.raises(logprobe.LogprobeError, match="changed during the run"):
            model.score(["Snow is white", "Coal is black"], start_token="none")


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ({"model.absent.weight": torch.ones(1)}, "no tensor 'model.absent.weight'"),
        ({QUERY: torch.ones(32, 31)}, f"'{QUERY}' has the shape [32, 31], and needs [32, 32]"),
        ({QUERY: torch.eye(32).log()}, f"'{QUERY}' holds NaN or infinity"),
        ({NORM: (torch.arange(32) - 1).sqrt().bfloat16()}, f"'{NORM}' holds NaN"),
        ({NORM: torch.ones(32, dtype=torch.int8)}, f"'{NORM}' is int8"),
        ({"lm_head.weight": torch.ones(512, 32)}, "with other values"),
    ],
)
def test_a_wrong_tensor_changes_nothing(api, client, base, root, wrong, words):
    before, tensors = assert_serves(api, base), trained(base, 1).state_dict() | wrong
    with pytest.raises(logprobe.InputError) as refusal:
        client.update_weights(tensors)
    (root / "wrong").mkdir(exist_ok=True)
    save_file({key: x.clone() for key, x in tensors.items()}, root / "wrong/model.safetensors")
    response = api.send("/update_weights_from_disk", model_path="wrong")
    assert (response.status_code, response.json()["success"]) == (400, False)
    assert words in str(refusal.value)
    assert words in response.json()["message"]
    assert assert_serves(api, base, PROMPT[::-1]) == before


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"num_hidden_layers": 1}, "'model.layers.1.self_attn.q_proj.weight' is missing"),
        ({"rope_parameters": {"rope_theta": 5e5}}, "`rope_theta` is 500000"),
        ({"tie_word_embeddings": False}, "is tied to"),
    ],
)
def test_another_model_s_checkpoint_changes_nothing(api, client, base, root, changes, words):
    (other := tiny_model(**TIED | changes)).save_pretrained(root / "other")
    for given in (other, root / "other"):
        with pytest.raises(logprobe.InputError, match=words):
            client.update_weights(given)
    assert words in api.refusal("/update_weights", weight_dir="other")["message"]
    assert_serves(api, base)


def test_a_trainer_s_wrappers_are_seen_through_or_named(api, client, base):
    later = trained(base, 1)
    pairs = later.named_parameters()
    client.update_weights((name.replace(".mlp.", ".mlp._orig_mod."), x) for name, x in pairs)
    assert_serves(api, later)
    with pytest.raises(logprobe.InputError, match="merge it"):
        client.update_weights({"base_model.model.lm_head.lora_A.weight": torch.ones(1)})


def test_a_deadline_names_the_pause(api, monkeypatch):
    async def for_job(registry):
        await registry.newest()
        raise TimeoutError

    api.post("/pause")
    monkeypatch.setattr(WeightRegistry, "for_job", for_job)
    assert "is paused" in api.refusal("/v1/completions", 503, prompt=PROMPT)["message"]


def test_a_folder_must_be_whole_and_within_the_root(api, base, root, tmp_path):
    def refusal(path):
        return api.refusal("/update_weights", weight_dir=str(path))["message"]

    later, folder = trained(base, 1), root / "cut"
    later.save_pretrained(tmp_path)
    (root / "link").symlink_to(tmp_path)
    (root / "linked").mkdir()
    (root / "linked/model.safetensors").symlink_to(tmp_path / "model.safetensors")
    for path in (tmp_path, f"../{tmp_path.name}", "link", "linked"):
        assert "outside --weights-root" in refusal(path)
    assert "no folder" in refusal("absent")
    assert "no such folder" in refusal("a\0b")
    assert "no safetensors" in refusal(".")
    later.save_pretrained(folder, max_shard_size="20KB")
    index = folder / "model.safetensors.index.json"
    last = folder / json.loads(index.read_text())["weight_map"][NORM]
    last.write_bytes(last.read_bytes()[:-1])
    assert f"{last.name} cannot be read" in refusal("cut")
    save_file({}, last)
    assert f"{last.name} lacks 'model." in refusal("cut")
    last.unlink()
    assert f"{last.name} is missing, and with it 'model." in refusal("cut")
    index.unlink()
    assert "has shards, and no" in refusal("cut")
    assert_serves(api, base)


def test_a_full_disk_changes_nothing_and_keeps_nothing(api, base, root, monkeypatch):
    def write(store, key, value, overwrite=True):
        if "/tensor-19/" in key:
            raise OSError(errno.ENOSPC, "No space left on device")
        stores.add(store)
        return usual(store, key, value, overwrite)

    stores, usual = set(), MemoryStore.write
    monkeypatch.setattr(MemoryStore, "write", write)
    trained(base, 1).save_pretrained(root / "large")
    assert "No space" in api.refusal("/update_weights", 503, weight_dir="large")["message"]
    assert [key for store in stores for key in store.keys("") if "/tensor-" in key] == []
    assert_serves(api, base)


def test_buckets_count_only_once_all_have_come(api, base):
    def put(number, content, update="first"):
        return api.http.post(f"/v1/weights/{update}/{number}", content=content).status_code

    later = trained(trained(base, 1, NORM), 2, QUERY)
    buckets = [save({name: later.state_dict()[name]}) for name in (NORM, QUERY)]
    assert put(1, buckets[1]) == 200
    assert_serves(api, base)
    assert "bucket 0 has not" in api.refusal("/v1/weights", update="first", buckets=2)["message"]
    assert put(0, b"not safetensors") == 200
    assert "bucket 0 is not" in api.refusal("/v1/weights", update="first", buckets=1)["message"]
    assert put(0, bytes(1 + (1 << 20))) == 413
    assert put(-1, b"a") == put(20_000, b"a") == put(0, b"a", "a.b") == 400
    assert [put(0, buckets[0]), put(1, buckets[1])] == [200, 200]
    answers = [api.post("/v1/weights", update="first", buckets=2) for _ in range(2)]
    assert answers[0] == answers[1]  # a client may not have heard the first
    assert assert_serves(api, later) == answers[0]["system_fingerprint"]
    assert put(0, save({name: base.state_dict()[name] for name in (NORM, QUERY)})) == 200
    assert api.post("/v1/weights", update="first", buckets=1) != answers[0]  # the id once more
    assert_serves(api, base)


@pytest.mark.parametrize("stream", [False, True])
def test_a_generation_goes_on_across_an_update(api, client, base, stream):
    later, fields = trained(base, 1), LONG | {"echo": True, "return_token_ids": True}
    with interrupted(api, 10, "/v1/completions", prompt=PROMPT, stream=stream, **fields) as reply:
        client.update_weights(later, "later")
    lines = reply.result().text.replace("data: ", "").split("\n\n")
    parts = list(map(json.loads, lines[:-2] if stream else lines))
    choices = [part["choices"][0] for part in parts]
    ids = PROMPT + [token for choice in choices for token in choice["token_ids"]]
    spans = [span for choice in choices for span in choice["weight_versions"]]
    names = [span["version"] for span in spans for _ in range(span["start"], span["end"])]
    assert names == ["base"] * 7 + ["later"] * 33
    assert [span["start"] for span in spans] == [0, *(span["end"] for span in spans[:-1])]
    cut = len(PROMPT) - 1 + 7
    expected = [*token_logprobs(base, ids)[:cut], *token_logprobs(later, ids)[cut:]]
    assert_close([x for part in choices for x in part["logprobs"]["token_logprobs"]][1:], expected)
    assert parts[-1]["system_fingerprint"] == client.fingerprint


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_a_prompt_s_scores_are_not_split(api, client, base, max_tokens):
    later, fields = trained(base, 1), {"echo": True, "logprobs": 0, "max_tokens": max_tokens}
    with interrupted(api, 2, "/v1/completions", prompt=PROMPT, **fields) as reply:
        client.update_weights(later)
    scores = reply.result().json()["choices"][0]["logprobs"]["token_logprobs"]
    assert_close(scores[1 : len(PROMPT)], token_logprobs(later, PROMPT))
    assert reply.result().json()["system_fingerprint"] == client.fingerprint


@pytest.mark.parametrize("stream", [False, True])
def test_samples_share_no_prompt_scores_across_versions(api, client, base, monkeypatch, stream):
    core, models = api.workers.engine._core, {"base": base, "later": trained(base, 1)}
    one_at_a_time = replace(core._limits, sequences=1)
    monkeypatch.setattr(core, "_limits", one_at_a_time)
    monkeypatch.setattr(core, "_full_limits", one_at_a_time)
    fields = LONG | {"n": 2, "echo": True, "max_tokens": 8, "stream": stream}
    fields["logprob_token_ids"] = [[5]] * len(PROMPT)
    with interrupted(api, 6, "/v1/completions", prompt=PROMPT, **fields) as reply:
        client.update_weights(models["later"], "later")
    lines = reply.result().text.replace("data: ", "").split("\n\n")
    choices = [x for line in (lines[:-2] if stream else lines) for x in json.loads(line)["choices"]]
    for index, name in enumerate(["base" if stream else "later", "later"]):
        own = [choice for choice in choices if choice["index"] == index]
        assert next(span for x in own for span in x["weight_versions"])["version"] == name
        scores = own[0]["logprobs"]["token_logprobs"][1 : len(PROMPT)]
        assert_close(scores, token_logprobs(models[name], PROMPT))


@pytest.mark.parametrize(
    ("path", "mode", "ending", "tokens"),
    [("/pause_generation", None, "abort", 8), ("/pause", "wait", "length", 40)],
)
def test_a_pause_ends_or_waits_for_generations(api, base, path, mode, ending, tokens):
    sampling = {"max_new_tokens": 40, "ignore_eos": True}
    with interrupted(api, 10, "/generate", input_ids=PROMPT, sampling_params=sampling) as reply:
        api.post(path, mode=mode)
        assert not api.workers.engine._core.has_work
        facts = reply.result().json()["meta_info"]
    assert (facts["finish_reason"]["type"], facts["completion_tokens"]) == (ending, tokens)


def test_while_paused_requests_wait_and_cannot_keep_the_trainer_out(api, client, base):
    later = trained(base, 1)
    api.post("/pause_generation", mode="in_place")
    assert api.http.get("/is_paused").json() == {"is_paused": True}
    with ThreadPoolExecutor(3) as pool:
        waiting = [pool.submit(assert_serves, api, later) for _ in range(3)]
        wait_until(lambda: api.state.requests == 3)
        assert api.send("/v1/completions", prompt=PROMPT).status_code == 429
        client.update_weights(later)
        assert api.http.post("/continue_generation").json()["success"]
        assert {each.result() for each in waiting} == {client.fingerprint}
    assert api.http.get("/is_paused").json() == {"is_paused": False}


def test_the_cache_is_emptied_on_request(api, base):
    for method, path in [("GET", "/flush_cache"), ("POST", "/reset_prefix_cache")]:
        assert_serves(api, base)
        assert api.workers.engine.stats.cached_slots > 0
        assert api.http.request(method, path).json()["success"]
        assert api.workers.engine.stats.cached_slots == 0


def test_an_adapter_is_replaced_in_place_and_follows_its_base(api, client, base, root):
    tuned = Api(api.url, "tuned")
    for seed in (1, 2):
        shutil.rmtree(root / "adapter", ignore_errors=True)
        merged = save_adapter(base, root / "adapter", seed)
        api.post("/load_lora_adapter", lora_name="tuned", lora_path=str(root / "adapter"))
        assert_serves(tuned, merged)
    client.update_weights(later := trained(base, 1))
    assert_serves(tuned, save_adapter(later, root / "same adapter", 2))
    assert "holds an adapter" in api.refusal("/update_weights", weight_dir="adapter")["message"]


def test_a_request_that_waits_gets_the_adapter_that_is_loaded_meanwhile(api, base, root):
    def load(seed):
        merged = save_adapter(base, root / f"step {seed}", seed)
        api.post("/load_lora_adapter", lora_name="policy", lora_path=f"step {seed}")
        return merged

    async def for_job(registry):
        is_waiting.set()
        return await usual(registry)

    is_waiting, usual, body = threading.Event(), WeightRegistry.for_job, [{"ids": PROMPT}]
    load(1)
    api.post("/pause")
    with ThreadPoolExecutor(1) as pool, patch.object(WeightRegistry, "for_job", for_job):
        reply = pool.submit(Api(api.url, "policy").post, "/v1/logprobs", sequences=body)
        assert is_waiting.wait(120)
        later = load(2)
        api.post("/resume")
    assert_close(reply.result()["logprobs"], token_logprobs(later, PROMPT))


def test_doras_norms_and_saved_layers_meet_new_weights(api, client, base, root):
    targets = {"target_modules": ["q_proj", "down_proj", "embed_tokens"]}
    settings = targets | {"use_dora": True, "modules_to_save": ["input_layernorm"]}
    expected = save_trained(base, root / "dora", **settings)
    api.post("/load_lora_adapter", lora_name="dora", lora_path=str(root / "dora"))
    assert_serves(Api(api.url, "dora"), expected)
    client.update_weights(later := trained(base, 1))
    assert_serves(Api(api.url, "dora"), load_trained(later, root / "dora"))


def test_a_gloo_trainer_that_errs_or_hangs_up_changes_nothing(api, base):
    later, trainer = trained(base, 1), GlooTrainer(api)
    assert trainer.send(dict(later.named_parameters()), weight_version="a").json()["success"]
    before, tensors = assert_serves(api, later), base.state_dict()
    response = trainer.send({"absent": torch.ones(2)} | tensors)
    assert (response.status_code, "'absent'" in response.text) == (400, True)
    response = trainer.send(tensors, hangs_up_after=3)
    assert response.status_code == 400
    assert f"{list(tensors)[3]!r} did not arrive" in response.json()["message"]
    fields = {"names": [NORM], "dtypes": ["float32"], "shapes": [[32]]}
    assert "set it up again" in api.send("/update_weights_from_distributed", **fields).text
    assert assert_serves(api, later, PROMPT[::-1]) == before


@pytest.mark.usefixtures("loopback_only")
def test_a_group_is_joined_only_where_the_settings_allow(api):
    fields = {"master_address": "127.0.0.1", "master_port": 1, "rank_offset": 1, "world_size": 2}
    for wrong, words in [
        ({"master_address": "trainer.invalid"}, "--trainer-hosts"),
        ({"rank_offset": 2}, "has no room"),
        ({"backend": "nccl"}, "is on a CPU"),
    ]:
        response = api.send("/init_weights_update_group", **fields | wrong)
        assert (response.status_code, words in response.text) == (400, True)


def test_a_quantised_model_refuses(tmp_path):
    save_quantized(tmp_path, CHECKPOINTS["FP8 by tensor"])
    sentencepiece_tokenizer().save_pretrained(tmp_path)
    model = logprobe.load(tmp_path, weight_updates=True, cache_slots=512, threads=1)
    with model, pytest.raises(logprobe.InputError, match="since it is quantised"):
        model.update_weights({NORM: torch.ones(32)})


def test_in_process_weights_are_never_rounded(tmp_path):
    def assert_scores(model, weights):
        score = model.score("Snow is white and coal is black")
        assert_close(score.logprobs, token_logprobs(weights, [1, *score.ids]))

    tiny_model().bfloat16().save_pretrained(tmp_path)
    sentencepiece_tokenizer().save_pretrained(tmp_path)
    later, options = trained(tiny_model(), 1), {"cache_slots": 512, "threads": 1}
    with logprobe.load(tmp_path, weight_updates=True, **options) as model:
        assert model.update_weights(torch.nn.DataParallel(later)) == "1"
        sent = trained(later, 0, "nothing")
        later.lm_head.weight.data.zero_()  # the trainer goes on
        model.update_weights({NORM: sent.model.norm.weight})
        assert_scores(model, sent)
    with logprobe.load(tmp_path, weight_updates=True, update_dtype="bfloat16", **options) as model:
        with pytest.raises(logprobe.InputError, match="does not fit bfloat16"):
            model.update_weights(sent)
        sent.load_state_dict({key: x.bfloat16() for key, x in sent.state_dict().items()})
        model.update_weights(sent)
        assert_scores(model, sent)
