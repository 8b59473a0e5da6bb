"""`model.generate`."""

import json

import numpy as np
import pytest

import logprobe
from tests.support.oracle import assert_close, hf_tokenizer, token_logprobs
from tests.support.rollouts import masks_of, sampled_from

TEXTS = ["The wren sings", "Snow is", "The wren sings"]
CHATS = [[{"role": "user", "content": text}] for text in TEXTS]
DRAWN = {"max_tokens": 6, "temperature": 0.7, "top_p": 0.8, "seed": 4}


@pytest.fixture(scope="module")
def model(local):
    with logprobe.connect(local.url) as model:
        yield model


def dicts(samples):
    return json.loads(json.dumps([sample.to_dict() for sample in samples]))


def test_samples_have_the_models_and_the_samplers_logprobs(model, tiny_folder):
    samples = model.generate(TEXTS, n=2, sampling_mask=True, ignore_eos=True, **DRAWN)
    prompts = [ids for ids in hf_tokenizer(tiny_folder)(TEXTS).input_ids for _ in range(2)]
    for prompt, sample in zip(prompts, samples, strict=True):
        assert (sample.prompt_ids.tolist(), sample.finish_reason) == (prompt, "length")
        assert_close(sample.logprobs, token_logprobs(tiny_folder, [*prompt, *sample.ids])[-6:])
        rows = sampled_from(tiny_folder, prompt, sample.ids, 0.7, top_p=0.8)
        assert_close(sample.sampling_logprobs, rows[range(6), sample.ids])
        assert sample.sampling_mask == masks_of(rows)
    assert len({sample.ids.tobytes() for sample in samples}) == 6  # of equal prompts too


def test_ids_and_batches_change_nothing(model, local):
    expected = model.generate(TEXTS, **DRAWN)
    ids = [sample.prompt_ids for sample in expected]
    with logprobe.connect(local.url, batch_size=2) as other:
        assert dicts(other.generate(iter(ids), **DRAWN)) == dicts(expected)
    for one in (TEXTS[0], ids[0], ids[0].tolist(), np.array(ids[:1])):
        assert dicts(model.generate(one, **DRAWN)) == dicts(expected[:1])
    assert (expected[0].text, expected[0].sampling_mask) == (
        local.complete(TEXTS[0], **DRAWN)["text"],
        None,
    )
    assert model.generate([]) == []


def test_conversations_are_answered_as_chat_answers_them(model, local):
    for chat, sample in zip(CHATS, model.generate(CHATS, max_tokens=6, temperature=0), strict=True):
        fields = {"max_tokens": 6, "temperature": 0, "return_token_ids": True}
        reply = local.post("/v1/chat/completions", messages=chat, **fields)
        assert sample.prompt_ids.tolist() == reply["prompt_token_ids"]
        assert sample.text == reply["choices"][0]["message"]["content"]
    [ended] = model.generate(CHATS[0], allowed_token_ids=[2])
    assert (ended.ids.tolist(), ended.text, ended.finish_reason) == ([2], "", "stop")
    assert ended.sampling_logprobs.tolist() == [0]


@pytest.mark.parametrize(
    ("prompts", "options", "words"),
    [
        (["a", None], {}, r"`prompts\[1\]`: The text is missing"),
        (["a", []], {}, r"`prompts\[1\]`: It has neither"),
        ([[5], [10**6]], {}, r"`prompts\[1\]`: `prompt` has token id 1000000"),
        (["a", CHATS[0]], {}, "mixes conversations"),
        ("a", {"n": 0}, "`n` must be"),
        ("a", {"seed": 0.5}, "`seed` must be"),
        ("a", {"top_p": 2}, "`top_p`"),
    ],
)
def test_bad_arguments_are_named(model, prompts, options, words):
    with pytest.raises(logprobe.LogprobeError, match=words):
        model.generate(prompts, max_tokens=1, **options)


def test_a_misspelled_option_is_not_ignored(model):
    with pytest.raises(TypeError, match="topk"):
        model.generate("a", topk=5)
