"""Real replies against `/openapi.json`, in both directions: no reply has a key that the document
lacks, and the document has no route, media type or key that no reply shows."""

import json
from contextlib import contextmanager
from dataclasses import replace

import pytest
import safetensors.numpy
import safetensors.torch
from jsonschema import Draft202012Validator
from starlette.routing import compile_path

from logprobe_workers.messages.errors import RequestError
from serve_app.api.http.endpoint import Endpoint
from serve_app.api.routes import endpoints
from serve_app.settings import Settings
from serve_app.web.openapi import describe
from tests.support.adapters import save_adapter
from tests.support.local import local_server
from tests.support.models import tiny_model
from tests.support.pictures import user
from tests.support.seeing import picture, seeing_folder
from tests.support.talkers import ASKED, CHAT, RESPONSES, TIDE, flat, save_talker, saying, written
from tests.support.trainer import GlooTrainer

LIVE = {"weight_updates": True}
ENDPOINTS = endpoints(Settings(models=[LIVE], enable_tokenizer_info_endpoint=True, lora_root="a"))
NORM = "model.norm.weight"
RERANKER = {
    "rerank_template": "{{ messages[0].content }}? {{ messages[1].content }}:",
    "rerank_tokens": [" No", " Yes"],
}
THOUGHT_TEXT_AND_CALL = f"<think>Hm.</think>Wait.{written('tide', port='Hull')}</s>"

RAW_VIEWS = {"token_details": True, "top_p_logprobs": True, "nucleus_p": 0.004, "watch_tokens": [7]}
VIEWS = RAW_VIEWS | {
    "post_sampling_probs": True,
    "allowed_logprobs": True,
    "return_token_ids": True,
}
USAGE = {"stream_options": {"include_usage": True}}
COUNTING = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
ECHO = {"prompt": "a b", "max_tokens": 2, "echo": True, "logprobs": 1} | VIEWS
TALK = {"messages": ASKED, "max_tokens": 2, "logprobs": True, "top_logprobs": 1} | VIEWS
ANSWER = {"input": "a", "include": ["message.output_text.logprobs"], "top_logprobs": 1}
COLUMNS = {"sequences": [{"ids": [5, 6, 7], "watch_ids": [[8], [9]]}], "groups": ["word_start"]}
COLUMNS |= {"top_k": 2, "entropy": True, "variance": True, "rank": True, "hidden_states": True}
QUESTIONS = [
    {"type": "predicate", "instructions": "a", "name": "b"},
    {"type": "choice", "instructions": "a", "choices": [{"value": "b"}, {"value": True}]},
    {"type": "score", "instructions": "a", "levels": [{"label": "b"}, {"label": "c"}]},
]
LLAMA = {"prompt": "a", "n_predict": 2, "n_probs": 2, "return_tokens": True}
DETAILS = {"max_new_tokens": 2, "details": True, "top_n_tokens": 2}
TGI = {"inputs": "a b", "parameters": DETAILS}
SGLANG = {"input_ids": [5, 6, 7], "sampling_params": {"max_new_tokens": 2, "ignore_eos": True}}
SGLANG |= {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2}
FLAT = SGLANG | {"return_flat_raw_top_logprobs": True, "input_logprob_temperature": 2}
ID_VIEWS = {"logprobs": 2, "prompt_logprobs": 1, "prompt_logprob_token_ids": [[8], [9]]}
MASKS = {"top_k": 3, "return_sampling_mask": True}

STREAMS = [
    ("/v1/completions", ECHO | USAGE),
    ("/v1/completions", {"prompt": "a", "max_tokens": 2} | COUNTING),
    (CHAT, TALK | USAGE),
    (RESPONSES, ANSWER | {"max_output_tokens": 2, "instructions": "b"}),
    ("/completion", LLAMA),
    ("/completion", LLAMA | {"prompt": ["a", "b"], "post_sampling_probs": True}),
    ("/", TGI),
]
SPLIT = [
    (CHAT, TALK | {"tools": [TIDE], "max_tokens": 200, "top_p_logprobs": False}),
    (RESPONSES, ANSWER | {"tools": [flat(TIDE)]}),
]
PLAIN = [
    ("/v1/completions", ECHO | {"prompt_logprobs": 1}),
    (CHAT, {"messages": ASKED, "max_tokens": 1, "prompt_logprobs": 1}),
    ("/v1/choices", {"prompt": "a", "choices": [" b"], "top_logprobs": 1} | RAW_VIEWS),
    ("/v1/choices", {"prompt": "a", "choices": [" b", " bc"], "tokenizations": "all"}),
    ("/v1/decisions", {"input": "a", "questions": QUESTIONS}),
    ("/v1/logprobs", {"sequences": [{"prompt": "a b"}]}),
    ("/v1/logprobs", COLUMNS),
    ("/v1/rerank", {"query": "a", "documents": ["b"]}),
    (
        "/v1/rerank",
        {"query": "a", "documents": ["b"], "return_documents": False, "return_prompts": True},
    ),
    ("/v1/score", {"queries": "a", "documents": ["b"], "return_prompts": True}),
    ("/inference/v1/generate", {"token_ids": [5], "sampling_params": {"max_tokens": 1}}),
    (
        "/inference/v1/generate",
        {"token_ids": [5, 6, 7], "sampling_params": ID_VIEWS | {"max_tokens": 1}}
        | {"return_token_ids": True},
    ),
    ("/v1/rollouts", {"prompts": [{"prompt": "a"}], "max_tokens": 2} | MASKS),
    ("/v1/rollouts", {"prompts": [{"messages": ASKED}], "max_tokens": 2}),
    ("/inference/v1/generate", {"token_ids": [5], "sampling_params": MASKS | {"max_tokens": 1}}),
    ("/apply-template", {"messages": ASKED}),
    ("/tokenize", {"prompt": "a"}),
    ("/tokenize", {"prompt": "a", "return_token_strs": True, "return_offsets": True}),
    ("/tokenize", {"content": "a"}),
    ("/tokenize", {"messages": ASKED}),
    ("/tokenize", {"content": "a🦉", "with_pieces": True}),
    ("/detokenize", {"tokens": [5], "return_pieces": True}),
    ("/completion", {"prompt": "a", "n_predict": 1}),
    ("/generate", {"inputs": "a", "parameters": {"max_new_tokens": 1}}),
    ("/generate", TGI | {"parameters": DETAILS | {"decoder_input_details": True, "top_k": 5}}),
    ("/generate_stream", TGI),
    ("/generate_stream", {"inputs": "a", "parameters": {"max_new_tokens": 1}}),
    ("/generate", SGLANG | {"token_ids_logprob": [8], "return_text_in_logprobs": True}),
    ("/generate", FLAT),
    ("/generate", FLAT | {"return_flat_raw_top_logprobs_b64": True}),
    (
        "/generate",
        {"text": ["a"], "sampling_params": {"logit_bias": {"7": 100}, "stop_token_ids": [7]}},
    ),
]


def closed(schema):
    """The document lets a reply gain keys, which here must fail."""
    if isinstance(schema, list):
        return list(map(closed, schema))
    if not isinstance(schema, dict):
        return schema
    ban = {"additionalProperties": False} if "properties" in schema else {}
    return ban | {key: closed(value) for key, value in schema.items()}


def media_type(response):
    return response.headers["content-type"].partition(";")[0]


def values(response):
    if media_type(response) == "application/json":
        return [response.json()]
    if media_type(response) != "text/event-stream":
        return [response.text]
    data = [line[6:] for line in response.text.split("\n") if line.startswith("data: ")]
    return [own if own == "[DONE]" else json.loads(own) for own in data]


class Document:
    def __init__(self, document):
        self.paths, self.components = document["paths"], closed(document["components"])

    def place(self, response):
        request = response.request
        [path] = [own for own in self.paths if compile_path(own)[0].match(request.url.path)]
        return path, request.method.lower()

    def schema(self, response):
        path, method = self.place(response)
        replies = self.paths[path][method]["responses"]
        reply = replies.get(str(response.status_code), replies["default"])
        return reply["content"][media_type(response)]["schema"]

    def validator(self, schema):
        return Draft202012Validator(schema | {"components": self.components})

    def keys(self, schema, value=...):
        """The (type, key) pairs that a valid `value` has; without one, all that `schema` allows."""
        name, schema = self._resolved(schema)
        for branch in schema.get("anyOf", ()):
            if value is ... or self.validator(branch).is_valid(value):
                yield from self.keys(branch, value)
        for key, inner in schema.get("properties", {}).items():
            if value is ... or key in value:
                yield name, key
                yield from self.keys(inner, ... if value is ... else value[key])
        if isinstance(inner := schema.get("items", schema.get("additionalProperties")), dict):
            for item in [...] if value is ... else value.values() if type(value) is dict else value:
                yield from self.keys(inner, item)

    def _resolved(self, schema):
        name = schema.get("$ref", "").rpartition("/")[2]
        return name, self.components["schemas"].get(name, schema)


@contextmanager
def failing_in_mid_stream(api):
    engine = api.workers.engine

    async def run(job):
        batches = type(engine).run(engine, job)
        yield [replace(report, finish_reason=None) for report in await anext(batches)]
        await batches.aclose()
        raise RequestError("Lost.", status=503, code="replica_lost")

    engine.run = run
    try:
        yield
    finally:
        del engine.run


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """One with every optional route, whose model can call tools and rerank."""
    root = tmp_path_factory.mktemp("adapters")
    save_adapter(tiny_model(), root / "own")
    options = {"enable_tokenizer_info_endpoint": True, "lora_root": str(root)}
    folder, model = save_talker(tmp_path_factory.mktemp("talker")), {"served_model_name": "talker"}
    (root / "norm").mkdir()
    with local_server(
        folder, None, model | RERANKER | LIVE, weights_root=str(root), **options
    ) as api:
        api.norm = {NORM: safetensors.torch.load_file(f"{folder}/model.safetensors")[NORM]}
        safetensors.torch.save_file(api.norm, root / "norm/model.safetensors")
        yield api


@pytest.fixture(scope="module")
def document(server):
    return Document(server.http.get("/openapi.json").json())


@pytest.fixture(scope="module")
def replies(server, mixture):
    def both_ways(requests):
        return [server.send(p, **body, stream=own) for p, body in requests for own in (False, True)]

    sent = [server.send(path, **body) for path, body in PLAIN] + both_ways(STREAMS)
    sent.append(mixture.send("/generate", **SGLANG, return_routed_experts=True))
    sent.append(
        mixture.send("/inference/v1/generate", token_ids=[5] * 255, return_routed_experts=True)
    )
    with local_server(seeing_folder("smolvlm")) as seeing:
        messages = [user(picture(0)), {"role": "assistant", "content": "a"}]
        body = COLUMNS | {"sequences": [*COLUMNS["sequences"], {"messages": messages}]}
        sent += [seeing.send("/v1/logprobs", **body, format=own) for own in ("json", "safetensors")]
    with saying(server, THOUGHT_TEXT_AND_CALL):
        sent += both_ways(SPLIT)
    with failing_in_mid_stream(server):
        sent += (broken := [server.send(path, **body, stream=True) for path, body in STREAMS])
    assert all("Lost." in own.text for own in broken)
    sent.append(server.send("/v1/load_lora_adapter", lora_name="own", lora_path="own"))
    paths = [own.paths[0] for own in ENDPOINTS if own.method == "GET"]
    sent += [server.http.get(path.replace("{model:path}", "own")) for path in paths]
    sent.append(server.send("/v1/unload_lora_adapter", lora_name="own"))
    sent += of_a_trainer(server)
    assert [own.text for own in sent if own.status_code != 200] == []
    return sent


def of_a_trainer(server):
    """Its updates leave the weights as they are."""
    server.http.event_hooks["response"] = [(sent := []).append]
    server.http.post("/v1/weights/own/0", content=safetensors.torch.save(server.norm))
    server.send("/v1/weights", update="own", buckets=1)
    server.send("/update_weights_from_disk", model_path="norm")
    server.send("/update_weights", weight_dir="norm")
    server.send("/load_lora_adapter", lora_name="own", lora_path="own")
    trainer = GlooTrainer(server)
    trainer.send(server.norm)
    trainer.close()
    for path in ("/pause", "/resume", "/pause_generation", "/continue_generation", "/flush_cache"):
        server.send(path)
    server.http.event_hooks["response"] = []
    return sent


@pytest.fixture(scope="module")
def refusals(server):
    sent = [server.http.post(own.paths[0], json=[]) for own in ENDPOINTS if own.method == "POST"]
    sent += [server.send(path, **body, model="none") for path, body in STREAMS]
    sent += [server.http.get(f"{path}?model=none") for path in ("/props", "/info")]
    sent += [server.http.get("/v1/models/none"), server.send("/generate", input_ids=[-5])]
    sent.append(server.send("/completion", prompt=[5] * 3000))
    server.state.is_draining = True
    try:
        sent += [server.http.get("/ready"), *(server.send(path, **body) for path, body in STREAMS)]
    finally:
        server.state.is_draining = False
    assert {own.status_code for own in sent} == {400, 404, 503}
    return sent


def test_every_reply_and_event_fits_its_schema(document, replies, refusals):
    for response in replies + refusals:
        validator = document.validator(document.schema(response))
        assert values(response), response.request.content
        for value in values(response):
            validator.validate(value)


def test_what_strict_openai_leaves_out_is_optional(document, tiny_folder):
    with local_server(tiny_folder, strict_openai=True) as api:
        sent = [api.send("/v1/completions", prompt="a"), api.send(CHAT, **TALK)]
        sent.append(api.http.get("/v1/models"))
    for response in sent:
        assert response.status_code == 200
        document.validator(document.schema(response)).validate(response.json())


def test_a_reply_with_a_key_more_or_less_does_not_fit(document, replies):
    validator, reply = document.validator(document.schema(replies[0])), replies[0].json()
    assert not validator.is_valid(reply | {"usage": reply["usage"] | {"cost": 1}})
    assert not validator.is_valid({key: reply[key] for key in reply if key != "choices"})


def test_every_route_gives_each_of_its_media_types(document, replies):
    promised = set()
    for endpoint in ENDPOINTS:
        method, paths = endpoint.method.lower(), [compile_path(own)[1] for own in endpoint.paths]
        first, *aliases = (document.paths[path][method]["responses"] for path in paths)
        assert all(own == first for own in aliases)
        promised |= {(paths[0], method, name) for name in first["200"]["content"]}
    assert promised == {(*document.place(own), media_type(own)) for own in replies}


def test_every_described_key_is_in_some_reply(document, replies, refusals):
    described, seen = set(), set()
    for response in replies + refusals:
        schema = document.schema(response)
        described.update(document.keys(schema))
        seen.update(key for value in values(response) for key in document.keys(schema, value))
    assert ("WatchedToken", "in_top_p") in described
    assert described == seen


def test_the_safetensors_file_has_the_columns_of_the_json_reply(document, replies):
    [file] = [own.content for own in replies if media_type(own) == "application/octet-stream"]
    header = json.loads(file[8 : 8 + int.from_bytes(file[:8], "little")])
    keys = document.components["schemas"]["Columns"]["properties"].keys()
    assert {*safetensors.numpy.load(file), *header["__metadata__"]} == keys


def test_a_route_without_a_schema_cannot_be_described():
    async def undescribed(parameters, service):
        return {}

    with pytest.raises(TypeError, match="undescribed"):
        describe([*ENDPOINTS, Endpoint(("/new",), undescribed)])
