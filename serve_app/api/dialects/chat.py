"""`POST /v1/chat/completions`."""

from dataclasses import dataclass, field

from logprobe_workers.text.replies.delimiters import Call, Region
from logprobe_workers.text.replies.splitting import Delta
from serve_app.api.dialects.replies import envelope, generation_usage, new_id, stream_chunks
from serve_app.api.fields.turns import TurnFields
from serve_app.api.http.endpoint import Reply
from serve_app.api.http.request_log import current_request
from serve_app.api.planning.generation import Piece
from serve_app.api.planning.service import Service
from serve_app.api.replies.entries import EntryWriter, Json
from serve_app.api.replies.lazy_json import LazyList
from serve_app.api.replies.segments import Tokens, segments


class ChatRequest(TurnFields):
    pass


async def chat(body: ChatRequest, service: Service) -> Reply:
    """Continue a conversation."""
    model = await service.resolve(body.model)
    generation, entries = await body.plan_turn(model, service)
    current_request().ignored += body.left_out(body.messages, model)
    kind = _ChoiceWriter if generation.splitting is None else _SplitChoiceWriter
    writer = kind(body, entries, service.settings.strict_openai)
    ids = generation.prompts[0].ids
    prompt_ids = {"prompt_token_ids": ids.tolist()} if body.return_token_ids else {}
    if body.stream:
        head = envelope("chatcmpl", "chat.completion.chunk", model)
        opening = [
            {"choices": [_chunk_choice(index, {"role": "assistant", "content": None})]}
            for index in range(body.n)
        ]
        opening[0] |= prompt_ids
        return stream_chunks(generation, head, writer.chunk_choices, body.stream_options, opening)

    pieces = await generation.collect()
    reply = envelope("chatcmpl", "chat.completion", model) | prompt_ids
    reply["choices"] = LazyList(map(writer.choice, pieces))
    if not service.settings.strict_openai:
        reply["prompt_logprobs"] = None
    if body.prompt_logprobs is not None and (scores := pieces[0].prompt_scores) is not None:
        reply["prompt_logprobs"] = entries.prompt_logprobs(scores, body.prompt_logprobs)
    return reply | {"usage": generation_usage(generation)}


def _chunk_choice(index: int, delta: Json) -> Json:
    return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}


@dataclass
class _ChoiceWriter:
    body: ChatRequest
    entries: EntryWriter
    strict: bool

    def choice(self, piece: Piece) -> Json:
        choice = {"index": piece.index, "message": self._message(piece)}
        return choice | self._tokens(Tokens(piece.scores, piece.placed)) | self._end(piece)

    def chunk_choices(self, piece: Piece) -> list[Json]:
        choices = [
            _chunk_choice(piece.index, delta) | self._tokens(tokens)
            for delta, tokens in (
                self._deltas(piece) if piece.placed or piece.finish_reason else ()
            )
        ]
        if piece.finish_reason:
            choices.append(_chunk_choice(piece.index, {}) | self._end(piece))
        return choices

    def _message(self, piece: Piece) -> Json:
        return {"role": "assistant", "content": piece.text, "refusal": None}

    def _deltas(self, piece: Piece) -> list[tuple[Json, Tokens]]:
        return [({"content": piece.text}, Tokens(piece.scores, piece.placed))]

    def _end(self, piece: Piece) -> Json:
        end: Json = {"finish_reason": piece.finish_reason}
        return (
            end if self.strict else end | {"stop_reason": self.body.stop_reason(piece.stopped_by)}
        )

    def _tokens(self, tokens: Tokens) -> Json:
        body = self.body
        fields: Json = {"logprobs": None}
        if body.return_token_ids:
            fields["token_ids"] = tokens.scores["ids"].tolist()
        if body.wants_logprobs:
            listed = tokens if body.return_token_ids or body.asks_for_views else tokens.shown()
            fields["logprobs"] = {"content": listed.entries(self.entries), "refusal": None}
        return fields


@dataclass
class _SplitChoiceWriter(_ChoiceWriter):
    _seen: set[tuple[int, Region]] = field(default_factory=set)  # of each sample

    def _message(self, piece: Piece) -> Json:
        shares = [own.share for own in segments(Tokens(piece.scores, piece.placed))]
        self._seen |= {(piece.index, share.region) for share in shares}
        message = super()._message(piece)
        if not (piece.text or self._is_empty(piece)):
            message["content"] = None
        thought = "".join(share.text for share in shares if share.region == "reasoning")
        calls = [_call(share.call) for share in shares if share.call]
        return message | self._thought(thought) | ({"tool_calls": calls} if calls else {})

    def _deltas(self, piece: Piece) -> list[tuple[Json, Tokens]]:
        own = segments(Tokens(piece.scores, piece.placed))
        self._seen.update((piece.index, share.region) for share, _ in own)
        deltas = [(self._delta(share), tokens) for share, tokens in own]
        if piece.finish_reason and self._is_empty(piece):
            deltas[-1][0]["content"] = ""
        lists_all = self.body.return_token_ids or self.body.asks_for_views
        return [pair for pair in deltas if pair[0] or lists_all or piece.finish_reason]

    def _delta(self, share: Delta) -> Json:
        if share.call is not None:
            return {"tool_calls": [{"index": share.call_index} | _call(share.call)]}
        return {"content": share.text} if share.region == "content" else self._thought(share.text)

    def _thought(self, text: str) -> Json:
        return {"reasoning": text, "reasoning_content": text} if text and not self.strict else {}

    def _is_empty(self, piece: Piece) -> bool:
        regions = ("content", "reasoning", "tool_call")
        return self._seen.isdisjoint((piece.index, region) for region in regions)

    def _end(self, piece: Piece) -> Json:
        end = super()._end(piece)
        has_called = (piece.index, "tool_call") in self._seen and not self.body.names_a_tool
        if has_called and piece.finish_reason != "length":
            end["finish_reason"] = "tool_calls"
        return end


def _call(call: Call) -> Json:
    return {"id": new_id("call_"), "type": "function", "function": call._asdict()}
