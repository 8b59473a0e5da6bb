"""Faults that users meet in other servers, each with its right result, on the real server."""

import codecs
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from tests.support.chance import reseed
from tests.support.http import assert_same, join_chunks
from tests.support.models import GPT2, SMOL
from tests.support.oracle import assert_close, distributions, hf_tokenizer, token_logprobs

THE, LONE_C3, LONE_A1, END_OF_TEXT = 262, 127, 94, 50256
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"


def both_ways(api, prompt, **fields):
    """The plain reply, after checking that the stream joins to it."""
    plain = api.complete(prompt, seed=0, **fields)
    assert_same(api.complete_streamed(prompt, seed=0, **fields), plain)
    return plain


def test_echo_without_generation_through_the_official_client(gpt2):
    client = openai.OpenAI(base_url=f"{gpt2.url}/v1", api_key="none")
    reply = client.completions.create(model=GPT2, prompt="Tea", echo=True, max_tokens=0, logprobs=1)
    logprobs = reply.choices[0].logprobs
    assert (logprobs.token_logprobs, logprobs.top_logprobs) == ([None], [None])
    assert (reply.choices[0].text, reply.usage.completion_tokens) == ("Tea", 0)


def test_a_streamed_echo_sends_the_prompt_once_and_first(gpt2):
    fields = {"echo": True, "logprobs": 1, "max_tokens": 2, "logit_bias": {THE: 100}}
    first, *rest = gpt2.chunks(COMPLETIONS, prompt="The kettle is", **fields)
    assert first["choices"][0]["text"] == "The kettle is"
    assert "".join(chunk["choices"][0]["text"] for chunk in rest) == " the the"
    assert len(both_ways(gpt2, "The kettle is", **fields)["logprobs"]["tokens"]) == 5


def test_no_alternatives_still_gives_the_tokens_own_value(gpt2, smol):
    logprobs = gpt2.complete([464], logprobs=0, max_tokens=1, logit_bias={3797: 100})["logprobs"]
    assert_close(logprobs["token_logprobs"], token_logprobs(GPT2, [464, 3797]))
    assert logprobs["top_logprobs"] == [{" cat": logprobs["token_logprobs"][0]}]
    [entry] = smol.chat("Hi", logprobs=True, max_tokens=1, temperature=0)["logprobs"]["content"]
    assert entry["top_logprobs"] == []
    assert entry["logprob"] < 0


def test_lists_of_ids(gpt2):
    def texts(prompt):
        reply = gpt2.post(COMPLETIONS, prompt=prompt, echo=True, max_tokens=0)
        return [choice["text"] for choice in reply["choices"]]

    assert texts([464, 3797]) == ["The cat"]
    assert texts([[464, 3797], [464]]) == ["The cat", "The"]
    assert gpt2.refusal(COMPLETIONS, prompt=[999999])["param"] == "prompt"


def test_a_forced_token_displaces_no_alternative(smol):
    tokenizer, messages = hf_tokenizer(SMOL), [{"role": "user", "content": "Hi"}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    row = distributions(SMOL, ids)[-1]
    choice = smol.chat("Hi", logprobs=True, top_logprobs=3, max_tokens=1, logit_bias={30000: 100})
    [entry], best = choice["logprobs"]["content"], np.argsort(-row)[:3]
    assert_close(entry["logprob"], row[30000])
    assert [other["token"] for other in entry["top_logprobs"]] == tokenizer.batch_decode(
        best[:, None]
    )
    assert_close([other["logprob"] for other in entry["top_logprobs"]], row[best])


def prompt_seen(api, messages, **fields):
    reply = api.post(CHAT, messages=messages, max_tokens=1, return_token_ids=True, **fields)
    return reply["prompt_token_ids"]


@pytest.mark.parametrize("fields", [{}, {"add_special_tokens": True}])
def test_one_bos_when_template_and_tokenizer_both_add_it(tiny, fields):
    ids = prompt_seen(tiny, [{"role": "user", "content": "yes"}], **fields)
    assert (ids[0], ids.count(1)) == (1, 1)


def test_a_continued_message_keeps_its_newline_under_a_trimming_template(tiny, smol):
    messages = [{"role": "user", "content": "Birds"}, {"role": "assistant", "content": "1. Wren\n"}]
    for api in (tiny, smol):
        ids = prompt_seen(api, messages, continue_final_message=True)
        assert api.post("/detokenize", tokens=ids)["prompt"].endswith("1. Wren\n")


def test_the_edge_of_the_window(gpt2):
    assert gpt2.complete([THE] * 1024, max_tokens=0)["finish_reason"] == "length"
    assert gpt2.complete([THE] * 1023, max_tokens=1, temperature=0)["text"]
    message = gpt2.refusal(COMPLETIONS, prompt=[THE] * 1025, max_tokens=0)["message"]
    assert "1025" in message
    assert "1024" in message


def test_a_seed_is_independent_of_its_neighbours(gpt2):
    def texts(seed, n):
        reply = gpt2.post(COMPLETIONS, prompt="Once", seed=seed, n=n, max_tokens=12)
        return [choice["text"] for choice in reply["choices"]]

    alone = texts(5, 3)
    with ThreadPoolExecutor(4) as pool:
        _, again, _, single = pool.map(texts, [None, 5, None, 5], [2, 3, 4, 1])
    assert len(set(alone)) == 3
    assert (again, single) == (alone, alone[:1])


def test_requests_without_a_seed_differ_and_the_tests_can_repeat_them(tiny, local):
    def two_texts(api):
        reseed("the same")
        return [api.complete("Once", max_tokens=12, ignore_eos=True)["text"] for _ in range(2)]

    first, second = two_texts(tiny)
    assert first != second
    assert two_texts(tiny) == two_texts(local) == [first, second]


def test_an_end_of_text_token_has_an_entry(gpt2):
    fields = {"echo": True, "logprobs": 1, "max_tokens": 1, "logit_bias": {END_OF_TEXT: 100}}
    choice = both_ways(gpt2, "The cat", **fields)
    assert choice["logprobs"]["tokens"] == ["The", " cat", "<|endoftext|>"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("The cat", [0, 3, 7])


def test_a_stop_string_across_tokens(gpt2):
    choice = both_ways(gpt2, "x", logprobs=0, logit_bias={THE: 100}, stop="he t")
    assert (choice["text"], choice["logprobs"]["text_offset"]) == (" t", [1, 3])


def test_offsets_count_code_points(gpt2):
    logprobs = both_ways(gpt2, "Thé is", echo=True, logprobs=0, max_tokens=1)["logprobs"]
    assert logprobs["text_offset"] == [0, 2, 3, 6]


def test_pieces_of_a_character_are_spelled_apart(gpt2):
    logprobs = gpt2.complete("🦉", echo=True, logprobs=10, max_tokens=0)["logprobs"]
    assert all(len(keyed) in (10, 11) for keyed in logprobs["top_logprobs"][1:])
    escaped = "".join(token.removeprefix("bytes:") for token in logprobs["tokens"])
    assert codecs.decode(escaped, "unicode_escape").encode("latin-1") == "🦉".encode()
    assert logprobs["text_offset"] == [0, 0, 0]


def test_sentencepiece_spaces_keep_alternatives_apart(tiny, tiny_folder):
    ids = hf_tokenizer(tiny_folder).convert_tokens_to_ids(["▁yes", "yes"])
    fields = {"max_tokens": 1, "logprobs": True, "temperature": 0, "return_token_ids": True}

    def alternatives(**more):
        return tiny.chat("Is it?", **fields, **more)["logprobs"]["content"][0]["top_logprobs"]

    assert [entry["token"] for entry in alternatives(logprob_token_ids=ids)] == [" yes", "yes"]
    assert_same(alternatives(top_logprobs=5), alternatives(top_logprobs=20)[:5])


def test_tokens_that_form_no_character_keep_their_entries(gpt2):
    choice = both_ways(gpt2, "x", logprobs=0, max_tokens=3, logit_bias={LONE_C3: 100})
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("\ufffd" * 3, ["bytes:\\xc3"] * 3)


def test_held_text_is_flushed_with_each_positions_own_alternatives(gpt2):
    fields = {"logprobs": 2, "max_tokens": 3, "logit_bias": {THE: 100}, "stop": " the the the end"}
    choice = join_chunks(gpt2.chunks(COMPLETIONS, prompt=[87], **fields))[0]
    assert (choice["text"], choice["finish_reason"]) == (" the the the", "length")
    best = [max(keyed.values()) for keyed in choice["logprobs"]["top_logprobs"]]
    assert_close(best, distributions(GPT2, [87, THE, THE]).max(1))


@pytest.mark.parametrize("sampler", [{"top_p": 0.01}, {"top_k": 1}, {"temperature": 0.2}])
def test_samplers_leave_logprobs_alone(gpt2, sampler):
    fields = {"logprobs": 5, "max_tokens": 1, "return_token_ids": True, "seed": 0}
    choice, row = (
        gpt2.complete([464, 3797], **fields, **sampler),
        distributions(GPT2, [464, 3797])[-1],
    )
    assert_close(choice["logprobs"]["token_logprobs"], row[choice["token_ids"]])
    values = sorted(choice["logprobs"]["top_logprobs"][0].values())
    assert_close(values[-5:], np.sort(row)[-5:])


def test_top_probs_are_what_the_sampler_kept(gpt2):
    choice = gpt2.complete("The cat", top_k=2, post_sampling_probs=True, logprobs=5, max_tokens=1)
    probs = [other["prob"] for other in choice["logprobs"]["content"][0]["top_probs"]]
    assert (len(probs), sum(probs)) == (2, pytest.approx(1))


def test_warm_equals_cold(gpt2):
    def echo(ending, k, salt):
        fields = {"echo": True, "max_tokens": 0, "logprobs": k, "cache_salt": salt}
        return gpt2.complete("The door was painted" + ending, **fields)

    gpt2.complete("The door was painted red", max_tokens=1, cache_salt="unscored")
    for step, (ending, k) in enumerate([(" red", 1), (" blue", 5), (" red", 1)]):
        cold = echo(ending, k, f"cold {step}")
        assert None not in cold["logprobs"]["token_logprobs"][1:]
        assert_same(echo(ending, k, "warm"), cold)
        assert_same(echo(ending, k, "unscored"), cold)


def test_extreme_settings_give_strict_json_and_true_values(gpt2):
    fields = {"temperature": 0.01, "top_p": 0.3, "post_sampling_probs": True, "logprobs": 3}
    choice = gpt2.complete([464], max_tokens=1, logit_bias={LONE_A1: 100}, **fields)
    [entry] = choice["logprobs"]["content"]
    assert (entry["bytes"], entry["token"], entry["prob"]) == ([0xA1], "\\xa1", 1)
    assert_close(entry["logprob"], token_logprobs(GPT2, [464, LONE_A1])[0])


def test_overlapping_choices_get_a_warning(gpt2):
    fields = {"prompt": "I planted a", "choices": [" pea", " pear", " pear tree"]}
    assert "overlap" in gpt2.post("/v1/choices", **fields)["data"][0]["warnings"][0]
    assert gpt2.post("/v1/choices", terminator=".", **fields)["data"][0]["warnings"] == []


def test_a_trailing_space_moves_into_the_choices(gpt2):
    items = [
        {"prompt": "Snow is ", "choices": ["white", "black"]},
        {"prompt": "Snow is", "choices": [" white", " black"]},
    ]
    moved, clean = gpt2.post("/v1/choices", items=items)["data"]
    assert (moved["prompt_tail"], len(moved["warnings"]), clean["warnings"]) == (" ", 1, [])
    assert_close(*([c["relative_prob"] for c in result["choices"]] for result in (moved, clean)))


def test_a_model_without_a_chat_template_says_what_to_do(gpt2):
    message = gpt2.refusal(CHAT, messages=[{"role": "user", "content": "Hi"}])["message"]
    assert "/v1/completions" in message
    assert "--chat-template" in message


def test_messages_beyond_grpcs_default_cap_cross_whole(tiny):
    prompts = [[5] * 255 + [last % 512] for last in range(2048)]  # over 4 MiB each way
    reply = tiny.post(COMPLETIONS, prompt=prompts, max_tokens=0, echo=True, logprobs=0)
    assert [len(choice["logprobs"]["tokens"]) for choice in reply["choices"]] == [256] * 2048
