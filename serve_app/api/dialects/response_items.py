"""A split reply as the items of the Responses API, and the events that build them."""

import time
from dataclasses import dataclass, field
from itertools import chain, count

from logprobe_workers.messages.errors import RequestError
from logprobe_workers.messages.reports import Scores
from logprobe_workers.text.replies.splitting import Delta
from serve_app.api.dialects.replies import new_id
from serve_app.api.planning.generation import Generation, Piece
from serve_app.api.replies.entries import EntryWriter, Json
from serve_app.api.replies.lazy_json import LazyList
from serve_app.api.replies.segments import Segment, Tokens, segments

_PREFIXES = {"content": "msg_", "reasoning": "rs_", "tool_call": "fc_"}
_PARTS = {"content": "output_text", "reasoning": "reasoning_text"}


@dataclass
class _Item:
    first: Delta
    id: str
    entries: EntryWriter | None
    call_id: str = field(default_factory=lambda: new_id("call_"))
    status: str = "in_progress"
    parts: list[Segment] = field(default_factory=list)

    def spelled(self) -> Json:
        head: Json = {"id": self.id, "status": self.status}
        if (call := self.first.call) is not None:
            head |= {"type": "function_call", "call_id": self.call_id, "name": call.name}
            return head | {"arguments": call.arguments if self.parts else ""}
        head |= {"content": [self.part()] if self.parts else []}
        if self.first.region == "reasoning":
            return head | {"type": "reasoning", "summary": []}
        return head | {"type": "message", "role": "assistant"}

    def part(self) -> Json:
        annotated: Json = {"annotations": []} if self.first.region == "content" else {}
        return {"type": _PARTS[self.first.region]} | self.text(self.parts, "text") | annotated

    def text(self, parts: list[Segment], key: str) -> Json:
        text = {key: "".join([part.share.text for part in parts])}
        if self.first.region != "content":
            return text
        if self.entries is None:
            return text | {"logprobs": []}
        # Written anew for each event, since as JSON they are many times the size of their scores.
        scores = Scores.join([part.tokens.scores for part in parts])
        placed = list(chain.from_iterable(part.tokens.placed for part in parts))
        logprobs: LazyList = Tokens(scores, placed).shown().entries(self.entries)
        return text | {"logprobs": logprobs}


class ResponseWriter:
    def __init__(self, generation: Generation, entries: EntryWriter | None, echoed: Json) -> None:
        self._generation, self._entries = generation, entries
        self._head = {"id": new_id("resp_"), "object": "response", "created_at": int(time.time())}
        self._head |= {"model": generation.model.name, "error": None} | echoed
        self._items: list[_Item] = []
        self._numbers = count()

    def whole(self, piece: Piece) -> Json:
        self.events(piece)
        return self._response(_status(piece))

    def opening(self) -> list[Json]:
        names = ("created", "in_progress")
        return [self._event(name, response=self._response("in_progress")) for name in names]

    def events(self, piece: Piece) -> list[Json]:
        events = []
        for segment in segments(Tokens(piece.scores, piece.placed)):
            if segment.share.region == "markup":
                continue
            if not self._is_open or self._items[-1].first.region != segment.share.region:
                events += self._close("completed") + self._open(segment.share)
            events += self._extend(segment)
        if piece.finish_reason is not None:
            events += self._close(status := _status(piece))
            events.append(self._event(status, response=self._response(status)))
        return events

    def failure(self, error: RequestError) -> Json:
        if self._is_open:
            self._items[-1].status = "incomplete"
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        response = self._response("failed") | {"error": {"code": code, "message": error.message}}
        return self._event("failed", response=response)

    @property
    def _is_open(self) -> bool:
        return bool(self._items) and self._items[-1].status == "in_progress"

    def _open(self, share: Delta) -> list[Json]:
        self._items.append(item := _Item(share, new_id(_PREFIXES[share.region]), self._entries))
        events = [self._of_item("output_item.added", item=item.spelled())]
        if share.call is None:
            events.append(self._of_part("content_part.added", part=item.part()))
        return events

    def _extend(self, segment: Segment) -> list[Json]:
        (item := self._items[-1]).parts.append(segment)
        if (call := segment.share.call) is None:
            name = f"{_PARTS[item.first.region]}.delta"
            return [self._of_part(name, **item.text([segment], "delta"))]
        return [
            self._of_item("function_call_arguments.delta", item_id=item.id, delta=call.arguments),
            self._of_item("function_call_arguments.done", item_id=item.id, **call._asdict()),
            *self._close("completed"),
        ]

    def _close(self, status: str) -> list[Json]:
        if not self._is_open:
            return []
        item, events = self._items[-1], []
        item.status = status
        if item.first.call is None:
            name = f"{_PARTS[item.first.region]}.done"
            events.append(self._of_part(name, **item.text(item.parts, "text")))
            events.append(self._of_part("content_part.done", part=item.part()))
        return [*events, self._of_item("output_item.done", item=item.spelled())]

    def _of_part(self, kind: str, /, **fields: object) -> Json:
        return self._of_item(kind, item_id=self._items[-1].id, content_index=0, **fields)

    def _of_item(self, kind: str, /, **fields: object) -> Json:
        return self._event(kind, output_index=len(self._items) - 1, **fields)

    def _event(self, kind: str, /, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _response(self, status: str) -> Json:
        reason = {"reason": "max_output_tokens"} if status == "incomplete" else None
        return self._head | {
            "status": status,
            "incomplete_details": reason,
            "output": [item.spelled() for item in self._items],
            "usage": self._usage() if status in ("completed", "incomplete") else None,
        }

    def _usage(self) -> Json:
        own = self._generation
        return {
            "input_tokens": own.prompt_tokens,
            "output_tokens": own.completion_tokens,
            "total_tokens": own.prompt_tokens + own.completion_tokens,
            "input_tokens_details": {"cached_tokens": own.cached_tokens, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": own.reasoning_tokens},
        }


def _status(piece: Piece) -> str:
    return "incomplete" if piece.finish_reason == "length" else "completed"
