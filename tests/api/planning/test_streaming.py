"""A stream, joined, equals the plain reply, however the engine's reports are batched."""

import asyncio
from dataclasses import replace
from itertools import pairwise

import numpy as np
import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from logprobe_workers.messages.reports import Report, Scores
from logprobe_workers.text.replies.stopping import TextStream
from serve_app.api.dialects import chat, completions
from serve_app.api.planning.service import ServedModel, Service
from serve_app.api.replies.lazy_json import encode
from serve_app.settings import Settings
from tests.support.bench import job
from tests.support.http import join_chunks

PIECES = [b"a", b"e", b" the", b" a", b"\xc3", b"\xa9", b"\xf0", b"\x9f", b"<s>", b"</s>"]


class Scripted:
    """An engine that generates given tokens, and reports them in given batches."""

    def __init__(self, real, tokens, cuts):
        self.encode, self._vocabulary = real.encode, real.text.info.vocabulary
        self._tokens, self._cuts = tokens, cuts

    async def run(self, job):
        text, tokens = TextStream(self._vocabulary, job.stops), []
        for token in self._tokens:
            if text.stopped_by is None:
                text.push(token)
                tokens.append(token)
        edges = sorted({0, len(tokens), *(cut for cut in self._cuts if cut < len(tokens))})
        for start, end in pairwise(edges):
            report = Report(0, generated=self._scores(tokens).rows(slice(start, end)))
            if start == 0 and job.prompt_views:
                report = replace(report, scored=self._scores(job.prompts[0][1:]))
            if end == len(tokens):
                report = replace(report, finish_reason="stop" if text.stopped_by else "length")
            yield [report]

    @staticmethod
    def _scores(tokens):
        places = np.arange(len(tokens))  # every position gets values of its own
        columns = {"ids": np.array(tokens, int), "logprobs": -1.0 - places, "ranks": places + 1}
        best = {"top_ids": 300 + places[:, None], "top_logprobs": -0.5 - places[:, None]}
        return Scores(columns | best | {"entropies": places / 2})


@pytest.mark.parametrize("route", ["completions", "chat"])
@settings(max_examples=150)
@given(
    st.lists(st.sampled_from(PIECES), min_size=1, max_size=12),
    st.lists(st.text("ae thé\ufffd", min_size=1, max_size=4), max_size=3),
    st.sets(st.integers(1, 12)),
    st.fixed_dictionaries(
        dict.fromkeys(
            ["include_stop_str_in_output", "skip_special_tokens", "token_details", "ignore_eos"],
            st.booleans(),
        )
    ),
)
def test_the_joined_stream_equals_the_plain_reply(local, route, pieces, stop, cuts, flags):
    real = local.workers
    tokens = [real.text.info.vocabulary.ids_by_piece[piece][-1] for piece in pieces]
    if route == "chat":
        handler, schema = chat.chat, chat.ChatBody
        fields = {
            "messages": [{"role": "user", "content": "é"}],
            "logprobs": True,
            "top_logprobs": 1,
        }
    else:
        handler, schema = completions.complete, completions.CompletionBody
        fields = {"prompt": "Thé", "echo": True, "logprobs": 1}

    async def ask(cuts, stream):
        model = ServedModel("m", real.text.info, real.engine.info, Scripted(real, tokens, cuts))
        body = schema(stop=stop, stream=stream, **fields, **flags)
        reply = await handler(body, Service(Settings(), {"m": model}))
        reply = [chunk async for batch in reply.batches for chunk in batch] if stream else reply
        return orjson.loads(b"".join(encode(reply)))

    plain = asyncio.run(ask((), stream=False))["choices"]
    assert join_chunks(asyncio.run(ask(cuts, stream=True))) == plain


def test_a_stream_makes_one_tokenizer_call_and_ids_make_none(local):
    before = local.workers.tokenizer_calls
    local.complete_streamed("yes", max_tokens=30, logprobs=2, ignore_eos=True, stop="never")
    local.complete_streamed([1, 300], max_tokens=30, logprobs=2, echo=True)
    assert local.workers.tokenizer_calls == before + 1


def test_a_reader_that_pauses_stalls_nothing_and_gets_the_rest_in_one_batch(local):
    engine = local.workers.engine

    async def read_slowly():
        before = engine.stats.generated_tokens
        batches = engine.run(job([1, 300], max_tokens=200, stream=True))
        first = await anext(batches)
        while engine.stats.generated_tokens < before + 200:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        async for _ in engine.run(job([1])):  # once this is through, so is the last report
            pass
        return [first, *[batch async for batch in batches]]

    batches = asyncio.run(asyncio.wait_for(read_slowly(), 120))
    assert len(batches) <= 2
    assert sum(len(report.generated) for [report] in batches) == 200


def test_usage_comes_last(local):
    options = {"include_usage": True}
    *chunks, last = local.chunks(
        "/v1/completions", prompt=[1, 5], max_tokens=3, n=2, ignore_eos=True, stream_options=options
    )
    assert all(chunk["usage"] is None and len(chunk["choices"]) == 1 for chunk in chunks)
    assert (last["choices"], last["usage"]["total_tokens"]) == ([], 8)


def test_unicode_line_breaks_cannot_cut_an_event(local):
    prompt = "a\u2028b\x85c\u2029"
    text = local.send("/v1/completions", prompt=prompt, echo=True, max_tokens=0, stream=True).text
    assert orjson.loads(text.splitlines()[0].removeprefix("data: "))["choices"][0]["text"] == prompt
