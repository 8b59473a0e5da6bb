"""The routes that trainers ask. Requests are built, and replies read, as their sources do."""

import base64
import io

import numpy as np
import pytest
import scipy.special

from tests.api.dialects.support import best_ids
from tests.support.local import local_server
from tests.support.oracle import assert_close, distributions

IDS = np.random.default_rng(6).integers(3, 500, 9).tolist()
SGLANG, VLLM = "/generate", "/inference/v1/generate"
SCORING = {"sampling_params": {"max_new_tokens": 0, "temperature": 0}, "return_logprob": True}


@pytest.fixture(scope="module")
def rows(tiny_folder):
    return distributions(tiny_folder, IDS)


@pytest.fixture(scope="module")
def tempering(tiny_folder):
    with local_server(tiny_folder, temper_prompt_logprobs=True) as api:
        yield api


def own_values(rows, ids=IDS):
    return rows[np.arange(len(ids) - 1), ids[1:]]


def assert_triples(triples, ids, row):
    assert [triple[1:] for triple in triples] == [[token, None] for token in ids]
    assert_close([triple[0] for triple in triples], row[ids])


def first_values(prompt_logprobs):
    """As prime-rl reads them."""
    return [next(iter(entry.values()))["logprob"] for entry in prompt_logprobs[1:]]


def npy(text):
    return np.load(io.BytesIO(base64.b64decode(text)))


@pytest.mark.parametrize("beside", [{}, {"logprobs_temperature": 3}])
def test_sglang_s_input_temperature_tempers_only_the_input(local, tiny_folder, rows, beside):
    fields = {"input_ids": IDS, "return_logprob": True, "logprob_start_len": 0} | beside
    fields |= {"top_logprobs_num": 2, "sampling_params": {"max_new_tokens": 1, "temperature": 0}}
    facts = local.post(SGLANG, input_logprob_temperature=0.8, **fields)["meta_info"]
    tempered = scipy.special.log_softmax(rows / 0.8, axis=1)
    assert_close([own[0] for own in facts["input_token_logprobs"][1:]], own_values(tempered))
    assert_triples(facts["input_top_logprobs"][1], best_ids(rows[0], 2), tempered[0])
    last = scipy.special.log_softmax(rows[-1] / beside.get("logprobs_temperature", 1))
    assert_triples(facts["output_token_logprobs"], best_ids(last, 1), last)
    assert facts["input_logprob_temperature"] == 0.8
    for bad in (0, [0.8]):
        error = local.refusal(SGLANG, input_logprob_temperature=bad, **fields)
        assert error["param"] == "input_logprob_temperature"


def test_slime(local, rows):
    assert local.http.get("/health_generate").status_code == 200
    facts = local.http.get("/get_model_info").json()
    assert facts == {"model_path": local.model, "is_generation": True}
    sampling = {"temperature": 0, "max_new_tokens": 0, "skip_special_tokens": False}
    body = {"input_ids": IDS, "sampling_params": sampling}
    response = local.http.post(SGLANG, json=body | {"return_logprob": True, "logprob_start_len": 0})
    assert "x-ignored-fields" not in response.headers
    reply = response.json()
    triples = reply["meta_info"]["input_token_logprobs"]
    assert triples[0] == [None, IDS[0], None]
    assert_close([item[0] for item in triples[1:]], own_values(rows))
    assert (reply["text"], reply["output_ids"]) == ("", [])
    assert reply["meta_info"]["finish_reason"] == {"type": "length", "length": 0}
    assert reply["meta_info"]["output_token_logprobs"] == []


@pytest.mark.parametrize("start", [-1, 0, 3, 8, 9])
def test_sglang_s_lists_begin_without_a_value(local, rows, start):
    fields = {"logprob_start_len": start, "top_logprobs_num": 3, "token_ids_logprob": [9, 4]}
    facts = local.post(SGLANG, input_ids=IDS, **SCORING, **fields)["meta_info"]
    own, best, named = (facts[f"input_{n}_logprobs"] for n in ("token", "top", "token_ids"))
    shown = IDS[start:] if start >= 0 else []
    assert [triple[1] for triple in own] == shown
    assert len(best) == len(named) == len(shown)
    if shown:
        assert own[0][0] is best[0] is named[0] is None
    for place in range(1, len(shown)):
        row = rows[start + place - 1]
        assert_triples(own[place : place + 1], [shown[place]], row)
        assert_triples(best[place], best_ids(row, 3), row)
        assert_triples(named[place], [9, 4], row)


def test_sglang_s_list_for_each_row(local, rows):
    lists = [[4, 5], [], [7]]
    fields = SCORING | {"logprob_start_len": 5, "token_ids_logprob_rows": lists}
    got = local.post(SGLANG, input_ids=IDS, **fields)["meta_info"]["input_token_ids_logprobs"]
    assert (len(got), got[0], got[2]) == (4, None, None)
    assert_triples(got[1], [4, 5], rows[5])
    assert_triples(got[3], [7], rows[7])


def test_sglang_s_flat_arrays(local, rows):
    fields = SCORING | {"logprob_start_len": 2, "top_logprobs_num": 300}
    fields |= {"input_ids": IDS, "return_flat_raw_top_logprobs": True}
    flat = local.post(SGLANG, **fields)["meta_info"]
    packed = local.post(SGLANG, return_flat_raw_top_logprobs_b64=True, **fields)["meta_info"]
    name = "input_top_logprobs"
    assert name not in flat
    assert (flat[f"{name}_shape"], flat[f"{name}_null_prefix"]) == ([6, 300], 1)
    assert_close(flat[f"{name}_val_flat"], -np.sort(-rows[2:-1])[:, :300].ravel())
    for part, dtype in (("val", "float32"), ("idx", "int32")):
        assert packed[f"{name}_{part}_flat_b64_dtype"] == dtype
        values = np.frombuffer(base64.b64decode(packed[f"{name}_{part}_flat_b64"]), dtype)
        assert_close(values, flat[f"{name}_{part}_flat"])


def test_sglang_generates_for_a_batch(local, tokenizer, tiny_folder):
    sampling = {"max_new_tokens": 5, "min_new_tokens": 5, "sampling_seed": 3, "temperature": 0.5}
    fields = {"return_logprob": True, "top_logprobs_num": 1, "return_text_in_logprobs": True}
    texts = ["The wren", "Snow is"]
    replies = local.post(SGLANG, text=texts, sampling_params=sampling, rid=["a", "b"], **fields)
    assert [reply["meta_info"]["id"] for reply in replies] == ["a", "b"]
    for text, reply in zip(texts, replies, strict=True):
        same = local.complete(text, max_tokens=5, min_tokens=5, seed=3, temperature=0.5)
        assert reply["text"] == same["text"]
        ids = tokenizer.encode(text) + reply["output_ids"]
        values, tokens, spelled = zip(*reply["meta_info"]["output_token_logprobs"], strict=True)
        assert list(tokens) == reply["output_ids"]
        assert all(spelled)
        assert_close(values, own_values(distributions(tiny_folder, ids), ids)[-5:])
    stop = replies[0]["output_ids"][0]
    sampling |= {"min_new_tokens": 0, "stop_token_ids": [stop]}
    [reply] = local.post(SGLANG, text=texts[:1], sampling_params=sampling)
    assert reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": stop}
    assert "output_token_logprobs" not in reply["meta_info"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"stream": True}, "stream"),
        ({"image_data": ["x"]}, "image_data"),
        ({"text": "a"}, "text"),
        ({"input_ids": [[5], [512]]}, "input_ids[1]"),
        ({"sampling_params": {"n": 2}}, "sampling_params.n"),
        ({"sampling_params": {"regex": "a"}}, "sampling_params.regex"),
        ({"sampling_params": [{}]}, "sampling_params"),
        ({"logprob_start_len": [0]}, "logprob_start_len"),
        ({"logprob_start_len": 10}, "logprob_start_len"),
        ({"top_logprobs_num": 1025}, "top_logprobs_num"),
        ({"token_ids_logprob": [[1]]}, "token_ids_logprob"),
        ({"token_ids_logprob_rows": [[1]] * 9}, "token_ids_logprob_rows"),
        ({"token_ids_logprob_rows": [[1]] * 8, "sampling_params": {}}, "token_ids_logprob_rows"),
    ],
)
def test_what_sglang_s_route_refuses(local, fields, param):
    usual = SCORING | {"input_ids": IDS, "logprob_start_len": 0}
    assert local.refusal(SGLANG, **usual | fields)["param"] == param


def test_prime_rl(local, rows):
    sampling = {"max_tokens": 1, "temperature": 1.0, "top_p": 1.0, "prompt_logprobs": 1}
    reply = local.post(VLLM, token_ids=IDS, sampling_params=sampling)
    assert reply["prompt_logprobs"][0] is reply["prompt_token_id_logprobs"] is None
    assert_close(first_values(reply["prompt_logprobs"]), own_values(rows))
    [choice] = reply["choices"]
    assert (len(choice["token_ids"]), choice["logprobs"]) == (1, None)


@pytest.mark.parametrize("also_whole", [None, 0])
def test_skyrl(local, rows, also_whole):
    sampling = {"max_tokens": 1, "detokenize": False, "prompt_logprobs": also_whole}
    sampling |= {"prompt_logprob_start": 5, "prompt_logprob_token_ids": [[7, -1, 9], [], [4]]}
    reply = local.post(VLLM, token_ids=IDS, sampling_params=sampling)
    table, none = npy(reply["prompt_token_id_logprobs"]), -np.inf
    assert table.dtype == np.float32
    assert_close(table, [[rows[5, 7], none, rows[5, 9]], [none] * 3, [rows[7, 4], none, none]])
    if also_whole is not None:
        assert_close(first_values(reply["prompt_logprobs"]), own_values(rows))


@pytest.mark.parametrize("count", [0, 1, 3])
def test_vllm_s_generated_logprobs(local, tiny_folder, count):
    sampling = {"max_tokens": 6, "n": 2, "logprobs": count, "seed": 1, "ignore_eos": True}
    reply = local.post(VLLM, token_ids=IDS, sampling_params=sampling, request_id="mine")
    assert (reply["request_id"], len(reply["choices"])) == ("mine", 2)
    for choice in reply["choices"]:
        rows = distributions(tiny_folder, IDS + choice["token_ids"])[8:-1]
        entries = zip(choice["logprobs"]["content"], choice["token_ids"], rows, strict=True)
        for entry, token, row in entries:
            order, listed = best_ids(row, 512), entry.pop("top_logprobs")
            ids = list(dict.fromkeys([token, *order[:count]]))[: max(count, 1)]
            assert listed[0] == entry
            assert [(o["token_id"], o["rank"]) for o in listed] == [
                (own, order.index(own) + 1) for own in ids
            ]
            assert_close([other["logprob"] for other in listed], row[ids])


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"stream": True}, "stream"),
        ({"features": {"a": 1}}, "features"),
        ({"output_mode": "text"}, "output_mode"),
        ({"token_ids": []}, "token_ids"),
        ({"token_ids": [512]}, "token_ids"),
        ({"sampling_params": {"bad_words": ["a"]}}, "sampling_params.bad_words"),
        ({"sampling_params": {"logprobs_temperature": 2}}, "sampling_params.logprobs_temperature"),
        *(
            (
                {"sampling_params": {"prompt_logprob_token_ids": lists}},
                "sampling_params.prompt_logprob_token_ids",
            )
            for lists in ([[1]] * 9, [[-2]] * 8, [[512]] * 8, [1] * 8)
        ),
    ],
)
def test_what_vllm_s_route_refuses(local, fields, param):
    assert local.refusal(VLLM, **{"token_ids": IDS} | fields)["param"] == param


def prompt_values(api, temperature, **top):
    """The prompt's logprobs in each form that trainers read."""
    sampling = {"temperature": temperature, "max_tokens": 1, "prompt_logprobs": 0}
    yield first_values(api.complete(IDS, **sampling, **top)["prompt_logprobs"])
    reply = api.post(VLLM, token_ids=IDS, sampling_params=sampling, **top)
    yield first_values(reply["prompt_logprobs"])
    sampling |= {"prompt_logprobs": None, "prompt_logprob_token_ids": [[t] for t in IDS[1:]]}
    reply = api.post(VLLM, token_ids=IDS, sampling_params=sampling, **top)
    yield npy(reply["prompt_token_id_logprobs"])[:, 0]
    fields = {"sampling_params": {"temperature": temperature, "max_new_tokens": 0}}
    reply = api.post(SGLANG, input_ids=IDS, logprob_start_len=0, **SCORING | fields, **top)
    yield [item[0] for item in reply["meta_info"]["input_token_logprobs"][1:]]


@pytest.mark.parametrize(
    ("has_flag", "temperature", "field", "effective"),
    [
        (False, 2, None, 1),
        (False, 2, 3, 3),
        (True, 2, None, 2),
        (True, 0, None, 1),
        (True, 2, 1, 1),
    ],
)
def test_which_temperature_counts(
    local, tempering, tiny_folder, has_flag, temperature, field, effective
):
    expected = own_values(distributions(tiny_folder, IDS, effective))
    api = tempering if has_flag else local
    for values in prompt_values(api, temperature, logprobs_temperature=field):
        assert_close(values, expected)


def test_the_flag_tempers_neither_the_echo_nor_what_is_generated(tempering, tiny_folder):
    fields = {"echo": True, "logprobs": 1, "prompt_logprobs": 1, "return_token_ids": True}
    prompts = [IDS, IDS[::-1]]
    reply = tempering.post(
        "/v1/completions", prompt=prompts, temperature=2, max_tokens=2, n=2, best_of=3, **fields
    )
    for choice in reply["choices"]:
        prompt = prompts[choice["index"] // 2]
        ids = prompt + choice["token_ids"]
        raw, tempered = distributions(tiny_folder, ids), distributions(tiny_folder, prompt, 2)
        assert_close(choice["logprobs"]["token_logprobs"][1:], own_values(raw, ids))
        assert_close(first_values(choice["prompt_logprobs"]), own_values(tempered, prompt))


def test_every_raw_view_is_tempered_and_sampling_is_not(local, tiny_folder):
    fields = {"max_tokens": 5, "seed": 2, "best_of": 6, "n": 3, "post_sampling_probs": True}
    fields |= {"token_details": True, "top_p_logprobs": True, "nucleus_p": 0.5, "logprobs": 2}
    fields |= {"watch_tokens": [9], "prompt": IDS}
    usual, tempered = (
        local.post("/v1/completions", logprobs_temperature=t, **fields)["choices"] for t in (1, 0.4)
    )
    assert [choice["text"] for choice in tempered] == [choice["text"] for choice in usual]
    entries = tempered[0]["logprobs"]["content"]
    assert_close(*([e["prob"] for e in own[0]["logprobs"]["content"]] for own in (usual, tempered)))
    rows = distributions(tiny_folder, IDS + [entry["id"] for entry in entries], 0.4)[8:-1]
    for entry, row in zip(entries, rows, strict=True):
        masses = np.exp(-np.sort(-row)).cumsum()
        size = int((masses < 0.5).sum()) + 1
        assert entry["nucleus"]["size"] == size
        assert_close(
            [entry["logprob"], entry["watched"][0]["logprob"], entry["top_logprobs"][0]["logprob"]],
            [row[entry["id"]], row[9], row.max()],
        )
        expected = [-(np.exp(row) * row).sum(), masses[size - 1]]
        assert_close([entry["entropy"], entry["nucleus"]["mass"]], expected)


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/choices", {"prompt": "a", "choices": ["b"]}),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}),
    ],
)
def test_a_route_that_would_not_temper_says_so(local, path, fields):
    assert local.refusal(path, logprobs_temperature=2, **fields)["param"] == "logprobs_temperature"


def test_lists_are_scored_once_for_all_samples(local, rows, monkeypatch):
    listed, run = [], local.workers.run

    async def noting(job):
        async for reports in run(job):
            listed.extend(report.extra for report in reports if report.extra is not None)
            yield reports

    monkeypatch.setattr(local.workers, "run", noting)
    sampling = {"n": 3, "max_tokens": 1, "prompt_logprob_token_ids": [[7]] * 8}
    reply = local.post(VLLM, token_ids=IDS, sampling_params=sampling | {"prompt_logprobs": 0})
    assert_close(npy(reply["prompt_token_id_logprobs"]), rows[:-1, [7]])
    assert len(listed) == 1


@pytest.mark.parametrize(
    ("fields", "item"),
    [
        ({"input_ids": [IDS, [1, 9999]]}, "input_ids[1]"),
        ({"input_ids": [IDS, IDS, [5] * 300]}, "input_ids[2]"),
        ({"input_ids": [IDS, [5]], "logprob_start_len": 3}, "input_ids[1]"),
        ({"text": ["a", "a b " * 300]}, "text[1]"),
    ],
)
def test_a_refused_batch_names_its_sequence(local, fields, item):
    assert f"`{item}`" in local.refusal(SGLANG, **SCORING, **fields)["message"]
