"""`/v1/logprobs`: every column against float64 transformers."""

import json

import numpy as np
import pytest
import safetensors.numpy
from scipy.special import logsumexp

from tests.support.local import local_server
from tests.support.oracle import TOLERANCE, assert_close, distributions, float64_model

PATH = "/v1/logprobs"
TRUNK, OTHER = np.random.default_rng(5).integers(3, 500, (2, 30)).tolist()
TYPES = {"offsets": "int64", "watched_offsets": "int64"}
TYPES |= dict.fromkeys(("starts", "ids", "top_ids"), "int32")


def binary(api, **fields):
    response = api.send(PATH, format="safetensors", **fields)
    assert response.headers["content-type"] == "application/octet-stream", response.text
    size = int.from_bytes(response.content[:8], "little")
    facts = json.loads(response.content[8 : 8 + size])["__metadata__"]
    return safetensors.numpy.load(response.content), facts


@pytest.mark.parametrize("temperature", [1, 0.3, 2, 100])
def test_every_column(local, tiny_folder, temperature):
    lists = [[7, 9, 7], [], [511], list(range(40)), []]
    sequences = [
        {"ids": TRUNK},
        {"ids": TRUNK[:20] + OTHER[:5], "start": 20, "watch_ids": lists},
        {"ids": OTHER[:4], "start": 4, "watch_ids": []},
        {"ids": OTHER[:3], "start": 2, "watch_ids": [[3]]},
    ]
    groups = [[5, 6, 5], [], list(range(512)), "word_start"]
    fields = {"sequences": sequences, "top_k": 33, "entropy": True, "variance": True}
    fields |= {"groups": groups, "logprobs_temperature": temperature}
    columns, facts = binary(local, **fields)
    model = float64_model(tiny_folder)
    starts = [own.get("start", 1) for own in sequences]
    pairs = list(zip((own["ids"] for own in sequences), starts, strict=True))
    rows = np.concatenate([distributions(model, ids, temperature)[s - 1 : -1] for ids, s in pairs])
    ids = [token for own, start in pairs for token in own[start:]]
    vocabulary = local.workers.text.info.vocabulary
    firsts = (piece[:1].decode("ascii", "ignore") for piece in vocabulary.pieces)
    spaced = [token for token, first in enumerate(firsts) if first.isspace()]
    entropy = -(np.exp(rows) * rows).sum(1)
    watched = [[]] * 29 + lists + [[3]]
    expected = {
        "offsets": [0, 29, 34, 34, 35],
        "starts": starts,
        "ids": ids,
        "logprobs": rows[np.arange(35), ids],
        "top_ids": np.argsort(-rows, kind="stable")[:, :33],
        "top_logprobs": -np.sort(-rows)[:, :33],
        "entropy": entropy,
        "variance": (np.exp(rows) * (rows + entropy[:, None]) ** 2).sum(1),
        "group_logprobs": np.column_stack(
            [logsumexp(rows[:, own], 1) for own in ([5, 6], [], range(512), [*spaced, 2])]
        ),
        "watched_offsets": np.cumsum([0, *map(len, watched)]),
        "watched_logprobs": np.concatenate([rows[at, own] for at, own in enumerate(watched)]),
    }
    assert columns.keys() == expected.keys()
    reply = local.post(PATH, **fields)
    for name, column in columns.items():
        assert column.dtype == TYPES.get(name, "float32"), name
        assert_close(column, expected[name])
        assert_close(reply[name], np.where(column == -np.inf, -9999, column))
    twins = columns["top_ids"] == columns["ids"][:, None]
    assert (columns["top_logprobs"][twins] == columns["logprobs"][twins.any(1)]).all()
    assert facts["model"] == reply["model"] == local.model
    assert json.loads(facts["usage"])["prompt_tokens"] == reply["usage"]["prompt_tokens"] == 62


@pytest.mark.parametrize("temperature", [1e-3, 1e-40, 5e-324])
def test_near_zero_the_order_stays_and_nothing_is_nan(local, temperature):
    fields = {"sequences": [{"ids": TRUNK}], "top_k": 4, "entropy": True, "variance": True}
    fields["groups"] = [[5]]
    usual, cold = (binary(local, logprobs_temperature=t, **fields)[0] for t in (1, temperature))
    np.testing.assert_array_equal(cold["top_ids"], usual["top_ids"])
    assert not any(np.isnan(column).any() for column in cold.values())
    gaps = usual["group_logprobs"][:, 0].astype(float) - usual["top_logprobs"][:, 0]
    if temperature == 1e-3:  # far below what a probability can hold
        assert_close((cold["group_logprobs"] - cold["top_logprobs"])[:, 0] * temperature, gaps)
    else:
        assert (cold["top_logprobs"][:, 0] == 0).all()


def test_a_prefix_is_computed_once_and_only_its_scored_rows_reach_the_head(local):
    def cost(**fields):
        before = local.workers.engine.stats
        rollouts = [{"ids": [*TRUNK, 400 + n, 5, 6], "start": 30} for n in range(8)]
        reply = local.post(PATH, sequences=rollouts, cache_salt="once", **fields)
        after = local.workers.engine.stats
        computed = after.computed_tokens - before.computed_tokens
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 8 * 33 - computed
        return computed, after.head_rows - before.head_rows, reply["logprobs"]

    computed, rows, tempered = cost(logprobs_temperature=2)
    assert (computed, rows) == (30 + 8 * 3, 1 + 8 * 2)
    computed, rows, cached = cost()
    assert (computed, rows) == (0, 0)
    computed, _, again = cost(top_k=64)
    assert computed == 0
    assert_close(cached, again)
    assert np.abs(np.subtract(tempered, cached)).max() > 100 * TOLERANCE


def test_long_and_short_lists_in_many_steps(tiny_folder):
    lists = [list(range(count)) for count in (0, 1, 90, 2, 0, 0, 0, 0, 0, 5, 1)]
    with local_server(tiny_folder, model_settings={"step_tokens": 4}) as api:
        reply = api.post(PATH, sequences=[{"ids": TRUNK[:12], "watch_ids": lists}] * 2)
    rows = distributions(tiny_folder, TRUNK[:12])
    expected = np.concatenate([rows[at, own] for at, own in enumerate(lists)])
    assert_close(reply["watched_logprobs"], [*expected, *expected])


def test_without_rows_the_columns_are_empty(local):
    columns, _ = binary(local, sequences=[{"ids": [5]}], top_k=3, groups=[[1]])
    assert [columns[name].shape for name in ("ids", "top_ids", "group_logprobs")] == [
        *((0,), (0, 3), (0, 1))
    ]
    assert local.post(PATH, sequences=[{"prompt": ""}], top_k=3)["top_ids"] == []


def test_texts_and_conversations(local, tokenizer, tiny_folder):
    talk = [{"role": "user", "content": "Is the kettle on?"}]
    answered = [*talk, {"role": "assistant", "content": "yes</s> it is "}]
    sequences = [
        {"prompt": "The wren sings"},
        {"prompt": "The wren si", "continuation": "ngs at dawn"},
        {"prompt": "The wren", "continuation": " sings", "start": 1},
        {"messages": answered},
    ]
    reply = local.post(PATH, sequences=sequences, special_tokens_as_text=False)
    whole, asked = (
        tokenizer.apply_chat_template(own, add_generation_prompt=own is talk)["input_ids"]
        for own in (answered, talk)
    )
    texts = ("The wren sings", "The wren sings at dawn", "The wren sings")
    starts = [1, len(tokenizer.encode("The wren")), 1, len(asked)]
    assert reply["starts"] == starts
    for place, ids in enumerate([*map(tokenizer.encode, texts), whole]):
        rows, start = slice(*reply["offsets"][place : place + 2]), starts[place]
        assert reply["ids"][rows] == ids[start:]
        expected = distributions(tiny_folder, ids)[np.arange(start - 1, len(ids) - 1), ids[start:]]
        assert_close(reply["logprobs"][rows], expected)


def test_a_conversation_ends_with_its_last_turn_s_end_token(tiny_folder, tokenizer):
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>\n{% endfor %}"
        "{{ 'assistant:' if add_generation_prompt else '</s>' }}"
    )
    messages = [{"role": "user", "content": "on?"}, {"role": "assistant", "content": "yes"}]
    with local_server(tiny_folder, model_settings={"chat_template": template}) as api:
        reply = api.post(PATH, sequences=[{"messages": messages}])
    assert tokenizer.convert_ids_to_tokens(reply["ids"]) == ["▁yes", "</s>"]


@pytest.mark.parametrize(
    ("sequence", "param"),
    [
        ({}, ""),
        ({"ids": [5], "prompt": "a"}, ""),
        ({"ids": [5], "continuation": "a"}, ""),
        ({"ids": []}, ".ids"),
        ({"ids": [5, 512]}, ".ids"),
        ({"ids": [5, 1.5]}, ".ids"),
        ({"ids": [5] * 257}, ".ids"),
        ({"prompt": "owl " * 300}, ".prompt"),
        ({"prompt": "owl", "continuation": [-1]}, ".continuation"),
        ({"prompt": "owl", "continuation": " owl" * 300}, ".continuation"),
        ({"ids": [5, 6], "start": 0}, ".start"),
        ({"prompt": "owl", "start": 99}, ".start"),
        ({"ids": [5, 6], "watch_ids": [[1], [2]]}, ".watch_ids"),
        ({"ids": [5, 6], "watch_ids": [1]}, ".watch_ids"),
        ({"ids": [5, 6], "watch_ids": [[512]]}, ".watch_ids"),
        ({"ids": [5, 6], "watch_ids": [[1] * 1025]}, ".watch_ids"),
        ({"ids": [5, 6], "logprobs_temperature": 2}, ".logprobs_temperature"),
        ({"messages": [{"role": "user", "content": "a"}] * 2}, ".messages"),
    ],
)
def test_a_bad_sequence_is_named(local, sequence, param):
    error = local.refusal(PATH, sequences=[{"prompt": "The wren"}, sequence])
    assert error["param"] == f"sequences[1]{param}"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"temperature": 2}, "logprobs_temperature"),
        ({"logprobs_temperature": 0}, "logprobs_temperature"),
        ({"top_k": 1025}, "top_k"),
        ({"groups": [[1]] * 65}, "groups"),
        ({"groups": [[1], [512]]}, "groups[1]"),
        ({"groups": [[1] * 140_000] * 2}, "280000 ids; the limit is 262144"),
        ({"groups": ["words"]}, "groups[0]"),
        ({"chat_template": "{{ messages }}"}, "chat_template"),
        ({"documents": [{"text": "a"}]}, "documents"),
        ({"format": "npy"}, "format"),
        ({"start": 2}, "start"),
    ],
)
def test_bad_options(local, fields, words):
    assert words in local.refusal(PATH, sequences=[{"ids": [5, 6]}], **fields)["message"]


def test_binary_values_have_their_own_limit(tiny_folder):
    with local_server(tiny_folder, max_reported_values=50, max_binary_bytes=29 * 88) as api:
        fields = {"sequences": [{"ids": TRUNK}], "top_k": 10}
        assert "values" in api.refusal(PATH, **fields)["message"]
        assert binary(api, **fields)[0]["top_ids"].shape == (29, 10)
        assert "bytes" in api.refusal(PATH, format="safetensors", entropy=True, **fields)["message"]


@pytest.mark.parametrize("prompt", ["The owl", [1, 300, 301], ""])
@pytest.mark.parametrize("nothing", ["", []])
def test_an_empty_rollout_has_no_rows(local, prompt, nothing):
    sequences = [{"prompt": prompt, "continuation": nothing}, {"ids": [1, 5]}]
    assert binary(local, sequences=sequences, top_k=2)[0]["offsets"].tolist() == [0, 0, 1]
    assert binary(local, sequences=sequences[:1], top_k=2)[0]["top_ids"].shape == (0, 2)
