"""Writes a split reply as the items of the Responses API, and as the events that build them."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from itertools import chain, count
from typing import Literal

from logprobe_workers.messages.errors import RequestError
from logprobe_workers.messages.reports import Scores
from logprobe_workers.text.replies.splitting import Delta
from serve_app.api.dialects import response_types as types
from serve_app.api.dialects.openai import new_id
from serve_app.api.dialects.response_types import Event
from serve_app.api.planning.running import Generation, Output
from serve_app.api.replies.entries import Entry, EntryWriter
from serve_app.api.replies.lazy_json import LazyList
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
        head = types.ItemHead(id=self.id, status=self.status)
        if (call := self.first.call) is not None:
            name, arguments = call.name, call.arguments if self.segments else ""
            return types.CallItem(
                **head, type="function_call", call_id=self.call_id, name=name, arguments=arguments
            )
        content = [self.part()] if self.segments else []
        if self.first.region == "reasoning":
            return types.ReasoningItem(**head, type="reasoning", content=content, summary=())
        return types.MessageItem(**head, type="message", role="assistant", content=content)

    def part(self) -> types.Part:
        text = "".join([segment.delta.text for segment in self.segments])
        if self.first.region == "reasoning":
            return types.ReasoningText(type="reasoning_text", text=text)
        logprobs = self.logprobs(self.segments)
        return types.OutputText(type="output_text", text=text, logprobs=logprobs, annotations=())

    def logprobs(self, parts: list[Segment]) -> LazyList[Entry]:
        """Writes entries anew for each event: as JSON they are many times the size of scores."""
        if self.entries is None:
            return LazyList(())
        scores = Scores.join([part.tokens.scores for part in parts])
        placed = list(chain.from_iterable(part.tokens.placed for part in parts))
        return Tokens(scores, placed).shown().entries(self.entries)


class ResponseWriter:
    def __init__(self, generation: Generation, with_logprobs: bool, echoed: types.Echoed) -> None:
        self._generation, self._echoed = generation, echoed
        entries = EntryWriter(generation.model.spelling, generation.job.views)
        self._entries = entries if with_logprobs else None
        self._id, self._created = new_id("resp_"), int(time.time())
        self._items: list[_Item] = []
        self._numbers = count()

    async def collect(self) -> types.Response:
        [output] = await self._generation.collect()
        self._events(output)
        return self._response(_status(output))

    async def stream(self) -> AsyncGenerator[list[Event], None]:
        """The opening events wait for the engine's first answer, so that a refusal has a status."""
        unsent: list[Event] = [
            self._response_event("response.created", self._response("in_progress")),
            self._response_event("response.in_progress", self._response("in_progress")),
        ]
        async with aclosing(self._generation.stream()) as stream:
            async for outputs in stream:
                yield unsent + [event for output in outputs for event in self._events(output)]
                unsent = []

    def failure(self, error: RequestError) -> Event:
        if self._is_open:
            self._items[-1].status = "incomplete"
        response = self._response("failed")
        response["error"] = types.ResponseFailure(
            code="server_error" if error.status >= 500 else "invalid_prompt", message=error.message
        )
        return self._response_event("response.failed", response)

    @property
    def _is_open(self) -> bool:
        return bool(self._items) and self._items[-1].status == "in_progress"

    def _events(self, output: Output) -> list[Event]:
        events = []
        for segment in segments(Tokens(output.scores, output.placed)):
            if segment.delta.region == "markup":
                continue
            if not self._is_open or self._items[-1].first.region != segment.delta.region:
                events += self._close("completed") + self._open(segment.delta)
            events += self._extend(segment)
        if output.finish_reason is not None:
            events += self._close(status := _status(output))
            response = self._response(status)
            if status == "completed":
                return [*events, self._response_event("response.completed", response)]
            return [*events, self._response_event("response.incomplete", response)]
        return events

    def _open(self, delta: Delta) -> list[Event]:
        self._items.append(item := _Item(delta, new_id(_PREFIXES[delta.region]), self._entries))
        added = types.ItemEvent(
            **self._of_item(), type="response.output_item.added", item=item.written()
        )
        if delta.call is not None:
            return [added]
        part = item.part()
        return [
            added,
            types.PartEvent(**self._in_part(), type="response.content_part.added", part=part),
        ]

    def _extend(self, segment: Segment) -> list[Event]:
        (item := self._items[-1]).segments.append(segment)
        text, call = segment.delta.text, segment.delta.call
        if call is not None:
            return [
                types.ArgumentsDelta(
                    **self._in_item(),
                    type="response.function_call_arguments.delta",
                    delta=call.arguments,
                ),
                types.ArgumentsDone(
                    **self._in_item(),
                    type="response.function_call_arguments.done",
                    name=call.name,
                    arguments=call.arguments,
                ),
                *self._close("completed"),
            ]
        head = self._in_part()
        if item.first.region == "reasoning":
            return [types.ReasoningDelta(**head, type="response.reasoning_text.delta", delta=text)]
        logprobs = item.logprobs([segment])
        return [
            types.TextDelta(
                **head, type="response.output_text.delta", delta=text, logprobs=logprobs
            )
        ]

    def _close(self, status: types.ItemStatus) -> list[Event]:
        if not self._is_open:
            return []
        item, events = self._items[-1], list[Event]()
        item.status = status
        if item.first.call is None:
            head, part = self._in_part(), item.part()
            if part["type"] == "reasoning_text":
                events.append(
                    types.ReasoningDone(
                        **head, type="response.reasoning_text.done", text=part["text"]
                    )
                )
            else:
                logprobs = item.logprobs(item.segments)
                events.append(
                    types.TextDone(
                        **head,
                        type="response.output_text.done",
                        text=part["text"],
                        logprobs=logprobs,
                    )
                )
            events.append(
                types.PartEvent(**self._in_part(), type="response.content_part.done", part=part)
            )
        return [
            *events,
            types.ItemEvent(
                **self._of_item(), type="response.output_item.done", item=item.written()
            ),
        ]

    # Each of the next four takes a sequence number.
    def _in_part(self) -> types.InPart:
        return types.InPart(**self._in_item(), content_index=0)

    def _in_item(self) -> types.InItem:
        return types.InItem(**self._of_item(), item_id=self._items[-1].id)

    def _of_item(self) -> types.OfItem:
        return types.OfItem(sequence_number=next(self._numbers), output_index=len(self._items) - 1)

    def _response_event(self, kind: types.ResponseEventType, response: types.Response) -> Event:
        return types.ResponseEvent(
            type=kind, sequence_number=next(self._numbers), response=response
        )

    def _response(self, status: Literal[types.ItemStatus, "failed"]) -> types.Response:
        has_ended = status in ("completed", "incomplete")
        return types.Response(
            id=self._id,
            object="response",
            created_at=self._created,
            model=self._generation.model.name,
            status=status,
            error=None,
            incomplete_details={"reason": "max_output_tokens"} if status == "incomplete" else None,
            output=[item.written() for item in self._items],
            usage=input_output_usage(self._generation.counts) if has_ended else None,
            **self._echoed,
        )


def _status(output: Output) -> Literal["incomplete", "completed"]:
    return "incomplete" if output.finish_reason == "length" else "completed"
