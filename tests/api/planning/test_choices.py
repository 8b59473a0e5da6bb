import re

import numpy as np
import pytest
from scipy.special import softmax

from tests.support.oracle import assert_close, distributions, hf_tokenizer, token_logprobs


def ask(api, **fields):
    return api.post("/v1/choices", **fields)["data"]


def column(result, name):
    return [choice[name] for choice in result["choices"]]


def test_many_questions_in_every_form(local, tiny_folder):
    tokenizer, messages = hf_tokenizer(tiny_folder), [{"role": "user", "content": "Is it?"}]
    chat = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    yes, tree = (tokenizer.encode(text)[1:] for text in ("yes", "a pear tree"))
    items = [
        {"prompt": "The owl"},
        {"messages": messages},
        {"prompt": [1, 300], "choices": [[400, 401], " yes"]},
    ]
    expected = [
        (tokenizer.encode("The owl"), [yes, tree]),
        (chat, [yes, tree]),
        ([1, 300], [[400, 401], yes]),
    ]
    results = ask(local, items=items, choices=[" yes", " a pear tree"], top_logprobs=2)
    for index, (result, (context, choices)) in enumerate(zip(results, expected, strict=True)):
        tokens = [token_logprobs(tiny_folder, context + ids)[-len(ids) :] for ids in choices]
        totals = np.array([values.sum() for values in tokens])
        assert (result["index"], result["best_index"]) == (index, totals.argmax())
        assert_close(column(result, "logprob"), totals)
        assert_close(column(result, "relative_prob"), softmax(totals))
        assert column(result, "absolute_prob") == pytest.approx(np.exp(totals), rel=1e-3)
        assert result["total_prob"] == pytest.approx(np.exp(totals).sum(), rel=1e-3)
        for entries, values in zip(column(result, "tokens"), tokens, strict=True):
            assert_close([entry["logprob"] for entry in entries], values)
            assert {len(entry["top_logprobs"]) for entry in entries} == {2}


def test_shares_survive_underflow(local, tiny_folder):
    choices = [[9, 400] * 60 + [last] for last in (5, 6)]
    [result] = ask(local, prompt=[1], choices=choices)
    last = distributions(tiny_folder, [1, *choices[0][:-1]])[-1, [5, 6]]
    assert column(result, "absolute_prob") == [0, 0]
    assert_close(column(result, "relative_prob"), softmax(last))


@pytest.mark.parametrize("mode", ["token", "byte"])
def test_length_normalisation_changes_only_the_shares(local, mode):
    fields = {"prompt": "The owl", "choices": [" yes", " a pear tree"]}
    [plain], [result] = ask(local, **fields), ask(local, length_normalization=mode, **fields)
    lengths = [4, 12] if mode == "byte" else list(map(len, column(plain, "tokens")))
    assert_close(column(result, "logprob"), column(plain, "logprob"))
    assert_close(
        column(result, "relative_prob"), softmax(np.divide(column(plain, "logprob"), lengths))
    )


def test_is_greedy(local):
    greedy = local.complete([1, 300], max_tokens=2, temperature=0, return_token_ids=True)[
        "token_ids"
    ]
    [result] = ask(local, prompt=[1, 300], choices=[greedy, [greedy[0], greedy[1] ^ 1]])
    assert column(result, "is_greedy") == [True, False]


def test_require_eos_is_scored_and_separates_overlapping_choices(local):
    fields = {"prompt": "I planted a", "choices": [" pea", " pear"]}
    [plain], [ended] = ask(local, **fields), ask(local, require_eos=True, **fields)
    assert (len(plain["warnings"]), ended["warnings"]) == (1, [])
    for before, after in zip(plain["choices"], ended["choices"], strict=True):
        assert after["tokens"][-1]["token"] == "</s>"
        assert_close(after["logprob"], before["logprob"] + after["tokens"][-1]["logprob"])


def test_all_tokenizations_count_byte_fallback_twins(local, tiny_folder):
    twins = local.workers.text.info.vocabulary.ids_by_piece[b"a"]
    [result] = ask(local, prompt=[1, 300], choices=["a"], tokenizations="all")
    [choice] = result["choices"]
    assert len(twins) == 2
    assert_close(choice["logprob"], np.logaddexp(*distributions(tiny_folder, [1, 300])[-1, twins]))
    assert choice["bounds"] == dict.fromkeys(["lower", "upper"], choice["logprob"]) | {
        "converged": True
    }


@pytest.mark.parametrize(
    ("bad", "param", "cause"),
    [
        ({"prompt": "a", "choices": ["x", "x"]}, "choices", "duplicates"),
        ({"prompt": "a", "choices": ["x", ""]}, "choices", "empty choice"),
        ({"prompt": "a"}, "choices", "is required"),
        ({"choices": ["x"]}, "prompt", "exactly one"),
        ({"prompt": [1, 9999], "choices": ["x"]}, "prompt", "token id 9999"),
        ({"prompt": "wren " * 300, "choices": ["x"]}, "prompt", "too long"),
        ({"prompt": "a", "choices": ["wren " * 300]}, "choices", "too long"),
    ],
)
def test_a_bad_item_is_named(local, bad, param, cause):
    good = {"prompt": "The owl", "choices": [" yes"]}
    alone = local.refusal("/v1/choices", **bad)
    assert (alone["param"], cause in alone["message"]) == (param, True)
    among = local.refusal("/v1/choices", items=[good, good, bad, good])
    message = re.sub("`(prompt|messages|choices)`", r"`items[2].\1`", alone["message"])
    assert among == alone | {"message": message, "param": f"items[2].{param}"}


@pytest.mark.parametrize(("instructions", "values"), [("Is it?", "aa"), ("x " * 300, "ab")])
def test_a_bad_question_of_a_decision_is_named(local, instructions, values):
    good = {"type": "predicate", "name": "on", "instructions": "Is it on?"}
    choices = [{"value": value} for value in values]
    bad = {"type": "choice", "name": "which", "instructions": instructions, "choices": choices}
    error = local.refusal("/v1/decisions", input="The owl", questions=[good, bad])
    assert ("`questions[1]`" in error["message"], error["param"]) == (True, "questions[1]")
