"""Completions and chat on the tiny model."""

import numpy as np
import pytest

from tests.support.oracle import assert_close, hf_tokenizer, token_logprobs

EOS, PADDING = 2, 511


def test_all_four_prompt_forms(local, tiny_folder):
    texts = ["The owl", "yes it is"]
    ids = [hf_tokenizer(tiny_folder).encode(text) for text in texts]
    for prompt, meant in ((texts[0], ids[:1]), (texts, ids), (ids[0], ids[:1]), (ids, ids)):
        reply = local.post(
            "/v1/completions", prompt=prompt, echo=True, logprobs=0, max_tokens=0, n=2
        )
        assert [choice["index"] for choice in reply["choices"]] == list(range(2 * len(meant)))
        assert reply["usage"]["prompt_tokens"] == sum(map(len, meant))
        for choice in reply["choices"]:
            expected = token_logprobs(tiny_folder, meant[choice["index"] // 2])
            assert_close(choice["logprobs"]["token_logprobs"][1:], expected)


def test_cached_tokens_and_salts(local):
    def cached(prompt, **fields):
        usage = local.post("/v1/completions", prompt=prompt, max_tokens=0, **fields)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert cached([7, 8, 9], cache_salt="a") == 0
    assert cached([7, 8, 9], cache_salt="a", n=3) == 3
    assert cached([7, 8, 5, 6], prompt_cache_key="a") == 2
    assert cached([[7, 8, 9], [7, 8, 5]], cache_salt="b") == 2


def test_max_tokens_is_cut_to_the_window(local):
    reply = local.post("/v1/completions", prompt=[5] * 250, max_tokens=10**9, ignore_eos=True)
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (
        6,
        "length",
    )
    messages = [{"role": "user", "content": "yes"}]
    usage = local.post("/v1/chat/completions", messages=messages, ignore_eos=True)["usage"]
    assert usage["total_tokens"] == 256


def test_best_of_keeps_the_best_by_logprob_per_token(local):
    fields = {"prompt": "yes", "seed": 3, "logprobs": 0, "max_tokens": 6, "stop": "e"}
    everyone = local.post("/v1/completions", n=8, **fields)["choices"]
    everyone.sort(key=lambda choice: -np.mean(choice["logprobs"]["token_logprobs"]))
    best = local.post("/v1/completions", n=2, best_of=8, **fields)["choices"]
    assert [(c["index"], c["text"]) for c in best] == list(
        enumerate(c["text"] for c in everyone[:2])
    )


def test_stop_reasons(local):
    def end(**fields):
        choice = local.complete("yes", max_tokens=4, logprobs=0, **fields)
        return choice["finish_reason"], choice["stop_reason"], len(choice["logprobs"]["tokens"])

    letter = 3 + ord("q")
    assert end(logit_bias={EOS: 100}) == ("stop", None, 1)
    assert end(logit_bias={EOS: 100}, min_tokens=2) == ("stop", None, 3)
    assert end(logit_bias={EOS: 100}, ignore_eos=True) == ("length", None, 4)
    assert end(logit_bias={letter: 100}, stop_token_ids=[letter]) == ("stop", letter, 1)
    before = local.workers.engine.stats.generated_tokens
    assert end(logit_bias={letter: 100}, stop="qq") == ("stop", "qq", 2)
    assert local.workers.engine.stats.generated_tokens == before + 2


@pytest.mark.parametrize(
    ("fields", "entries"), [({}, 0), ({"return_token_ids": True}, 1), ({"token_details": True}, 1)]
)
def test_chat_has_an_entry_for_the_end_of_turn_only_on_request(local, fields, entries):
    choice = local.chat("yes", logprobs=True, logit_bias={EOS: 100}, **fields)
    assert (choice["message"]["content"], len(choice["logprobs"]["content"])) == ("", entries)


def test_special_tokens_show_on_request(local):
    for skip, text in ((True, ""), (False, "<s><s>")):
        choice = local.complete("a", max_tokens=2, logit_bias={1: 100}, skip_special_tokens=skip)
        assert choice["text"] == text


def test_an_id_that_the_tokenizer_lacks(local):
    choice = local.complete([1], max_tokens=1, logprobs=0, logit_bias={PADDING: 100})
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("", ["token_id:511"])


def test_two_ids_with_one_spelling_get_two_keys(local):
    fallback, plain = local.workers.text.info.vocabulary.ids_by_piece[b"a"]
    for own, other in ((fallback, plain), (plain, fallback)):
        fields = {"logit_bias": {own: 100}, "logprob_token_ids": [plain, fallback]}
        [keyed] = local.complete([1], max_tokens=1, **fields)["logprobs"]["top_logprobs"]
        assert list(keyed) == ["a", f"token_id:{other}"]


def test_content_parts_and_plain_content_are_one_prompt(local):
    parts = [{"type": "text", "text": "yes"}, {"type": "text", "text": "it is"}]
    replies = [
        local.chat(content, seed=1, max_completion_tokens=5) for content in (parts, "yes\nit is")
    ]
    assert replies[0] == replies[1]


def test_truncating_to_fit_keeps_the_prompt_when_max_tokens_is_open_ended(local):
    fields = {"prompt": [1, 300, 301, 302], "truncate_prompt_tokens": -1, "logit_bias": {EOS: 100}}
    assert local.post("/v1/completions", max_tokens=256, **fields)["usage"]["prompt_tokens"] == 4


def test_byte_offsets_count_the_tokens_own_bytes(local):
    fields = {"echo": True, "token_details": True, "max_tokens": 2, "logit_bias": {3 + 0xA9: 100}}
    entries = local.complete([3 + 0xC3], **fields)["logprobs"]["content"]
    assert [entry["byte_offset"] for entry in entries] == [0, 1, 2]
