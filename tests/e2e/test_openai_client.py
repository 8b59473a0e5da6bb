"""The official client, and outlines on top of it."""

from typing import Literal

import openai
import pydantic
import pytest
from openai.types import Decision
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from scipy.special import softmax

from tests.support.models import GPT2, SMOL
from tests.support.oracle import assert_close, hf_tokenizer, token_logprobs

REQUEST = {
    "model": SMOL,
    "messages": [{"role": "user", "content": "Name one bird."}],
    "logprobs": True,
    "top_logprobs": 2,
    "n": 2,
    "seed": 4,
    "max_completion_tokens": 60,
}


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def plain(client):
    raw = client.chat.completions.with_raw_response.create(**REQUEST, stop=".")
    return ChatCompletion.model_validate_json(raw.text, strict=True)


def assert_same_entries(entries, choice):
    expected = choice.logprobs.content
    assert [entry.bytes for entry in entries] == [entry.bytes for entry in expected]
    assert_close([entry.logprob for entry in entries], [entry.logprob for entry in expected])


def test_plain(plain):
    assert [choice.index for choice in plain.choices] == [0, 1]
    for choice in plain.choices:
        spelled = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode()
        assert choice.message.content
        assert spelled.startswith(choice.message.content)
        assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {2}


def test_stream(client, plain, smol):
    options = {"stop": ".", "stream_options": {"include_usage": True}}
    for chunk in smol.chunks("/v1/chat/completions", **REQUEST, **options):
        ChatCompletionChunk.model_validate(chunk, strict=True)
    *chunks, last = client.chat.completions.create(**REQUEST, **options, stream=True)
    parts = [part for chunk in chunks for part in chunk.choices]
    opening = [(part.index, part.delta.role, part.delta.content) for part in parts[:2]]
    assert opening == [(0, "assistant", None), (1, "assistant", None)]
    assert last.usage.completion_tokens == plain.usage.completion_tokens
    for choice in plain.choices:
        own = [part for part in parts if part.index == choice.index]
        assert "".join(part.delta.content or "" for part in own) == choice.message.content
        assert own[-1].finish_reason == choice.finish_reason
        assert_same_entries([e for p in own if p.logprobs for e in p.logprobs.content], choice)


def test_the_accumulator(client, plain):
    with client.chat.completions.stream(**REQUEST, stop=".") as stream:
        final = stream.get_final_completion()
    for accumulated, choice in zip(final.choices, plain.choices, strict=True):
        assert accumulated.message.content == choice.message.content
        assert_same_entries(accumulated.logprobs.content, choice)


def test_models_and_errors(client):
    card = client.models.retrieve(GPT2)
    assert (card.max_model_len, card.dtype, len(card.commit)) == (1024, "float32", 40)
    assert {GPT2, SMOL} < {model.id for model in client.models.list()}
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model="nope", prompt="a")
    with pytest.raises(openai.BadRequestError, match="`model` is required"):
        client.completions.create(model=None, prompt="a")


REVIEW = "The soup was cold and the waiter was rude."
QUESTIONS = [
    {"type": "predicate", "name": "happy", "instructions": "Was the guest happy?"},
    {
        "type": "choice",
        "instructions": "What is it about?",
        "choices": [{"value": "food", "description": "meals"}, {"value": "food trucks"}],
    },
    {"type": "score", "instructions": "Rate it.", "levels": [{"label": x} for x in "ABC"]},
    {"type": "choice", "instructions": "Which?", "choices": [{"value": True}, {"value": "true"}]},
]


@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_decisions_equal_the_documented_prompt(client, name):
    raw = client.decisions.with_raw_response.create(model=name, input=REVIEW, questions=QUESTIONS)
    predicate, choice, score, typed = Decision.model_validate_json(raw.text, strict=True).answers

    tokenizer = hf_tokenizer(name)
    text = (
        f"{REVIEW}\n\nWhat is it about?\nAnswer with exactly one of these options:\n"
        "- food: meals\n- food trucks"
    )
    prompt, endings = f"{text}\nAnswer:", [" food\n", " food trucks\n"]
    if name == SMOL:
        messages = [{"role": "user", "content": text}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        endings = ["food<|im_end|>", "food trucks<|im_end|>"]
    expected = softmax([token_logprobs(name, tokenizer.encode(prompt + e)).sum() for e in endings])
    assert_close([option.probability for option in choice.probabilities], expected)
    assert choice.choice == ["food", "food trucks"][expected.argmax()]
    assert_close(choice.confidence, expected.max())
    assert (predicate.name, 0 < predicate.probability < 1) == ("happy", True)
    assert score.score == pytest.approx(sum(x.value * x.probability for x in score.probabilities))
    assert [option.value for option in typed.probabilities] == [True, "true"]


def test_decisions_compute_their_input_once(client):
    def computed(text):
        usage = client.decisions.create(
            model=GPT2, input=text, questions=QUESTIONS, prompt_cache_key=text
        ).usage
        return usage.input_tokens - usage.input_tokens_details.cached_tokens

    assert computed(REVIEW + " no" * 50 + ".") - computed(REVIEW + " no.") == 49


class Bird(pydantic.BaseModel):
    kind: Literal["wren", "owl"]
    flies: bool


@pytest.mark.parametrize("connect", ["from_openai", "from_vllm"])
def test_outlines_gets_a_valid_answer(client, connect):
    import outlines  # slow, so not while tests are collected

    model = getattr(outlines, connect)(client, SMOL)
    answer = model("Describe a bird.", Bird, temperature=0, max_tokens=120)
    assert Bird.model_validate_json(answer).kind in ("wren", "owl")
