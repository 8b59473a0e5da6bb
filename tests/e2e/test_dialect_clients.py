"""LiteLLM and `huggingface_hub` against the real server, and one prompt through every dialect."""

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub.errors import ValidationError

from tests.api.dialects.support import assert_best, best_ids, events, rows_for
from tests.support.models import GPT2, SMOL
from tests.support.oracle import assert_close, distributions, hf_tokenizer, token_logprobs

pytestmark = pytest.mark.usefixtures("loopback_only")

TEXTS = ["The kettle is on the stove", "Owls hunt at night"]


@pytest.fixture
def litellm(loopback_only, monkeypatch):
    import litellm  # it fetches a price list on import, unless the environment says otherwise

    monkeypatch.setattr(litellm, "telemetry", False, raising=False)
    return litellm


@pytest.fixture
def inference_client(only_gpt2, loopback_only, monkeypatch):
    # Offline, the client refuses loopback too. `loopback_only` still bars every other host.
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    with huggingface_hub.InferenceClient(only_gpt2.url, token="unused") as client:
        yield client


@pytest.mark.parametrize("form", ["text", "texts", "ids", "lists of ids"])
def test_litellm_scores_prompts(litellm, server, form):
    tokenizer = hf_tokenizer(GPT2)
    texts = TEXTS if form in ("texts", "lists of ids") else TEXTS[:1]
    all_ids = tokenizer(texts).input_ids
    prompt = {"text": texts[0], "texts": texts, "ids": all_ids[0], "lists of ids": all_ids}[form]
    reply = litellm.text_completion(
        model=f"text-completion-openai/{GPT2}",
        api_base=f"{server.url}/v1",
        api_key="unused",
        prompt=prompt,
        echo=True,
        max_tokens=0,
        logprobs=10,
    )
    assert [choice.text for choice in reply.choices] == texts
    assert reply.usage.completion_tokens == 0
    for choice, ids in zip(reply.choices, all_ids, strict=True):
        logprobs = choice.logprobs
        assert (logprobs.token_logprobs[0], logprobs.top_logprobs[0]) == (None, None)
        assert_close(logprobs.token_logprobs[1:], token_logprobs(GPT2, ids))
        rows = distributions(GPT2, ids)[:-1]
        for top, token, row in zip(logprobs.top_logprobs[1:], ids[1:], rows, strict=True):
            expected = list(dict.fromkeys([token, *best_ids(row, 10)]))
            assert list(top) == [tokenizer.decode(other) for other in expected]
            assert_close(list(top.values()), row[expected])


@pytest.mark.parametrize("stream", [False, True])
def test_litellm_chat(litellm, server, stream):
    tokenizer, messages = hf_tokenizer(SMOL), [{"role": "user", "content": "Describe an owl."}]
    reply = litellm.completion(
        model=f"openai/{SMOL}",
        api_base=f"{server.url}/v1",
        api_key="unused",
        messages=messages,
        max_tokens=6,
        temperature=0,
        logprobs=True,
        top_logprobs=5,
        stream=stream,
    )
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    text = "".join((choice.delta if stream else choice.message).content or "" for choice in choices)
    scored = [choice.logprobs for choice in choices if getattr(choice, "logprobs", None)]
    entries = [entry for logprobs in scored for entry in logprobs.content]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    ids = tokenizer(text).input_ids
    assert len(entries) == len(ids) == 6
    for entry, token, row in zip(entries, ids, rows_for(SMOL, prompt, ids), strict=True):
        best = best_ids(row, 5)
        assert token == best[0]
        assert [top.token for top in entry.top_logprobs] == list(map(tokenizer.decode, best))
        assert_close([top.logprob for top in (entry, *entry.top_logprobs)], row[[token, *best]])


def test_prefill_agrees_with_choices(inference_client, only_gpt2):
    stem, endings, last = "The doctor is a", [" man", " woman"], []
    for ending in endings:
        prefill = inference_client.text_generation(
            stem + ending, details=True, decoder_input_details=True, max_new_tokens=1
        ).details.prefill
        ids = hf_tokenizer(GPT2)(stem + ending).input_ids
        assert [token.id for token in prefill] == ids
        assert (prefill[0].logprob, prefill[-1].text) == (None, ending)
        assert_close([token.logprob for token in prefill[1:]], token_logprobs(GPT2, ids))
        last.append(prefill[-1].logprob)
    [result] = only_gpt2.post("/v1/choices", prompt=stem, choices=endings)["data"]
    assert_close([choice["logprob"] for choice in result["choices"]], last)
    assert result["best_index"] == np.argmax(last)


@pytest.mark.parametrize("stream", [False, True])
def test_inference_client_generates(inference_client, stream):
    tokenizer, fields = hf_tokenizer(GPT2), {"max_new_tokens": 5, "stream": stream}
    reply = inference_client.text_generation(TEXTS[0], details=True, top_n_tokens=3, **fields)
    if stream:
        sent = list(reply)
        reply = sent[-1]
        tokens, alternatives = [e.token for e in sent], [e.top_tokens for e in sent]
    else:
        tokens, alternatives = reply.details.tokens, reply.details.top_tokens
    ids = [token.id for token in tokens]
    rows = rows_for(GPT2, tokenizer(TEXTS[0]).input_ids, ids)
    assert ids == rows.argmax(1).tolist()
    assert_close([token.logprob for token in tokens], rows.max(1))
    for best, row in zip(alternatives, rows, strict=True):
        assert_best(best, row, 3)
    assert (reply.details.finish_reason, reply.details.generated_tokens) == ("length", 5)
    plain = "".join(inference_client.text_generation(TEXTS[0], **fields))
    assert reply.generated_text == plain == tokenizer.decode(ids)


def test_inference_client_reads_errors(inference_client):
    with pytest.raises(ValidationError, match=r"`parameters\.typical_p` is not supported"):
        inference_client.text_generation("Tea", typical_p=0.5)


def test_one_prompt_gives_the_same_numbers_in_every_dialect(smol):
    tokenizer, messages = hf_tokenizer(SMOL), [{"role": "user", "content": "Name a bird."}]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    ids = tokenizer(text).input_ids
    assert smol.post("/tokenize", messages=messages)["tokens"] == ids

    greedy = {"temperature": 0, "max_tokens": 3, "prompt_logprobs": 0, "return_token_ids": True}
    completion = smol.complete(text, logprobs=4, echo=True, **greedy)
    chat = smol.post(
        "/v1/chat/completions", messages=messages, logprobs=True, top_logprobs=4, **greedy
    )
    llama = {"prompt": text, "temperature": 0, "n_predict": 3, "n_probs": 4}
    llama_entries = smol.post("/completion", **llama)["completion_probabilities"]
    llama_events = events(smol, "/completion", stream=True, **llama)[:-1]
    tgi = {"max_new_tokens": 3, "top_n_tokens": 4}
    details = smol.post("/generate", inputs=text, parameters=tgi | {"decoder_input_details": True})[
        "details"
    ]
    tgi_events = events(smol, "/generate_stream", inputs=text, parameters=tgi)

    def values(entries):
        return [entry["logprob"] for entry in entries]

    def alternatives(entries):
        return [values(entry["top_logprobs"]) for entry in entries]

    rows = rows_for(SMOL, ids, completion["token_ids"])
    for best in (
        [list(top.values()) for top in completion["logprobs"]["top_logprobs"][len(ids) :]],
        alternatives(chat["choices"][0]["logprobs"]["content"]),
        alternatives(llama_entries),
        alternatives(event["completion_probabilities"][0] for event in llama_events),
        list(map(values, details["top_tokens"])),
        [values(event["top_tokens"]) for event in tgi_events],
    ):
        assert_close(best, -np.sort(-rows)[:, :4])

    [result] = smol.post("/v1/choices", prompt=ids[:1], choices=[ids[1:]])["data"]
    for scored in (
        completion["logprobs"]["token_logprobs"][1 : len(ids)],
        values(own for at in completion["prompt_logprobs"][1:] for own in at.values()),
        values(own for at in chat["prompt_logprobs"][1:] for own in at.values()),
        values(details["prefill"][1:]),
        values(result["choices"][0]["tokens"]),
    ):
        assert_close(scored, token_logprobs(SMOL, ids))


def test_litellm_knows_a_prompt_that_is_too_long(litellm, server):
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion(
            model=f"openai/{SMOL}",
            api_base=f"{server.url}/v1",
            api_key="unused",
            messages=[{"role": "user", "content": "owl " * 9000}],
        )
