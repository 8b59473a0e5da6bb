"""Writes a split reply as the items of the Responses API, and as the events that build them."""

import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from itertools import chain, count

from logprobe_workers.messages.errors import RequestError
from logprobe_workers.messages.reports import Scores
from logprobe_workers.text.replies.splitting import Delta
from serve_app.api.dialects import response_types as types
from serve_app.api.dialects.openai import new_id
from serve_app.api.dialects.response_types import Event
from serve_app.api.planning.running import Generation, Output
from serve_app.api.replies.entries import Entry, EntryWriter
from serve_app.api.replies.lazy_json import Json, LazyList
from serve_app.api.replies.segments import Segment, Tokens, segments
from serve_app.api.replies.usage import input_output_usage

_PREFIXES = {"content": "msg_", "reasoning": "rs_", "tool_call": "fc_"}


@dataclass
class _Item:
    first: Delta
    id: str
    entries: EntryWriter | None
    call_id: str = field(default_factory=lambda: new_id("call_"))
    status: types.ItemStatus = "in_progress"
    segments: list[Segment] = field(default_factory=list)

    def written(self) -> types.Item:
        if (call := self.first.call) is not None:
            arguments = call.arguments if self.segments else ""
            return types.CallItem(self.id, self.status, self.call_id, call.name, arguments)
        kind = types.ReasoningItem if self.first.region == "reasoning" else types.MessageItem
        return kind(self.id, self.status, [self.part()] if self.segments else [])

    def part(self) -> types.Part:
        text = "".join([segment.delta.text for segment in self.segments])
        if self.first.region == "reasoning":
            return types.ReasoningText(text)
        return types.OutputText(text, self.logprobs(self.segments))

    def logprobs(self, parts: list[Segment]) -> LazyList[Entry]:
        """Writes entries anew for each event: as JSON they are many times the size of scores."""
        if self.entries is None:
            return LazyList(())
        scores = Scores.join([part.tokens.scores for part in parts])
        placed = list(chain.from_iterable(part.tokens.placed for part in parts))
        return Tokens(scores, placed).shown().entries(self.entries)


class ResponseWriter:
    def __init__(self, generation: Generation, with_logprobs: bool, echoed: Json) -> None:
        self._generation, model = generation, generation.model
        self._entries = EntryWriter(model.spelling, generation.job.views) if with_logprobs else None
        self._empty = types.Response(
            **echoed, id=new_id("resp_"), created_at=int(time.time()), model=model.name
        )
        self._items: list[_Item] = []
        self._numbers = count()

    async def collect(self) -> types.Response:
        [output] = await self._generation.collect()
        self._events(output)
        return self._ended(output)

    async def stream(self) -> AsyncGenerator[list[Event], None]:
        """The opening events wait for the engine's first answer, so that a refusal has a status."""
        unsent: list[Event] = [
            types.ResponseEvent(self._empty, "response.created"),
            types.ResponseEvent(self._empty, "response.in_progress"),
        ]
        async with aclosing(self._generation.stream()) as stream:
            async for outputs in stream:
                unsent += [event for output in outputs for event in self._events(output)]
                yield list(map(self._numbered, unsent))
                unsent = []

    def failure(self, error: RequestError) -> Event:
        if self._is_open:
            self._items[-1].status = "incomplete"
        response = replace(self._empty, status="failed", output=[i.written() for i in self._items])
        response.error = types.ResponseFailure(
            "server_error" if error.status >= 500 else "invalid_prompt", error.message
        )
        return self._numbered(types.ResponseEvent(response, "response.failed"))

    def _numbered(self, event: Event) -> Event:
        event.sequence_number = next(self._numbers)
        return event

    @property
    def _is_open(self) -> bool:
        return bool(self._items) and self._items[-1].status == "in_progress"

    def _events(self, output: Output) -> list[Event]:
        events: list[Event] = []
        for segment in segments(Tokens(output.scores, output.placed)):
            if segment.delta.region == "markup":
                continue
            if not self._is_open or self._items[-1].first.region != segment.delta.region:
                events += [*self._close("completed"), *self._open(segment.delta)]
            events += self._extend(segment)
        if output.finish_reason in ("length", "abort"):
            events += self._close("incomplete")
            events.append(types.ResponseEvent(self._ended(output), "response.incomplete"))
        elif output.finish_reason is not None:
            events += self._close("completed")
            events.append(types.ResponseEvent(self._ended(output), "response.completed"))
        return events

    def _open(self, delta: Delta) -> Iterator[Event]:
        index, item = len(self._items), _Item(delta, new_id(_PREFIXES[delta.region]), self._entries)
        self._items.append(item)
        yield types.ItemEvent(index, item.written(), "response.output_item.added")
        if delta.call is None:
            yield types.PartEvent(index, item.id, item.part(), "response.content_part.added")

    def _extend(self, segment: Segment) -> Iterator[Event]:
        index, item = len(self._items) - 1, self._items[-1]
        item.segments.append(segment)
        if (call := segment.delta.call) is not None:
            yield types.ArgumentsDelta(index, item.id, call.arguments)
            yield types.ArgumentsDone(index, item.id, call.name, call.arguments)
            yield from self._close("completed")
        elif item.first.region == "reasoning":
            yield types.ReasoningDelta(index, item.id, segment.delta.text)
        else:
            yield types.TextDelta(index, item.id, segment.delta.text, item.logprobs([segment]))

    def _close(self, status: types.ItemStatus) -> Iterator[Event]:
        if not self._is_open:
            return
        index, item = len(self._items) - 1, self._items[-1]
        item.status = status
        if item.first.call is None:
            if isinstance(part := item.part(), types.ReasoningText):
                yield types.ReasoningDone(index, item.id, part.text)
            else:
                yield types.TextDone(index, item.id, part.text, item.logprobs(item.segments))
            yield types.PartEvent(index, item.id, part, "response.content_part.done")
        yield types.ItemEvent(index, item.written(), "response.output_item.done")

    def _ended(self, output: Output) -> types.Response:
        is_cut = output.finish_reason in ("length", "abort")
        return replace(
            self._empty,
            status="incomplete" if is_cut else "completed",
            incomplete_details={"reason": "max_output_tokens"} if is_cut else None,
            output=[item.written() for item in self._items],
            usage=input_output_usage(self._generation.counts),
        )
