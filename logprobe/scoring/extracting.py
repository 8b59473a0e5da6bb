"""Has the model write the JSON that a schema asks for, and gives each field its probability."""

import json
import math
from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from logprobe.aliases import Json
from logprobe.errors import InputError
from logprobe.results.extractions import Extraction, Field
from logprobe.scoring.batches import BATCH_CHARS
from logprobe.scoring.json_leaves import Leaf, leaves_of
from logprobe.scoring.provenance import provenance_of
from logprobe.transport.connection import Connection
from logprobe_workers.text.chat.conversation import without_thinking


def read_schema(given: Any) -> Json:
    """Returns a JSON schema, given one or a pydantic class."""
    schema = given.model_json_schema() if hasattr(given, "model_json_schema") else given
    if not isinstance(schema, Mapping):
        raise InputError("`schema` must be a JSON schema as a dictionary, or a pydantic class.")
    return dict(schema)


@dataclass(frozen=True)
class Request:
    messages: list[Json]

    @property
    def characters(self) -> int:
        """It fills a batch, since the chat route takes one conversation."""
        return BATCH_CHARS


@dataclass(frozen=True)
class Extractor:
    connection: Connection
    schema: Json
    max_tokens: int | None
    variables: Json  # of the chat template

    async def extract(self, requests: list[Request]) -> list[Extraction]:
        return [await self._extract(request.messages) for request in requests]

    async def _extract(self, messages: list[Json]) -> Extraction:
        schema = {"name": "reply", "schema": self.schema, "strict": True}
        reply = await self.connection.post(
            "/v1/chat/completions",
            messages=messages,
            chat_template_kwargs=without_thinking(self.variables),
            response_format={"type": "json_schema", "json_schema": schema},
            max_tokens=self.max_tokens,
            temperature=0,
            logprobs_mode="raw_logprobs",
            token_details=True,
            allowed_logprobs=True,
        )
        [choice] = reply["choices"]
        text, entries = choice["message"]["content"] or "", choice["logprobs"]["content"]
        if choice["finish_reason"] != "stop":
            raise InputError(
                f"The reply was cut off after {len(entries)} tokens, at {text[-40:]!r}. Raise "
                "`max_tokens`, or bound the schema's strings and arrays."
            )
        try:
            value, fields = json.loads(text), fields_of(text, entries)
        except RecursionError:
            raise InputError("The reply is nested too deeply.") from None
        return Extraction(value, fields, text, provenance=provenance_of(self.connection))


def fields_of(text: str, entries: list[Json]) -> dict[str, Field]:
    """Returns the fields of a reply, given the entries of all its tokens."""
    offsets, fields = [entry["byte_offset"] for entry in entries], {}
    for path, leaf in leaves_of(data := text.encode()).items():
        own = entries[_deciding(leaf, data, offsets)]
        logprob = math.fsum(entry["logprob"] for entry in own)
        allowed = math.fsum(entry["allowed_logprob"] for entry in own)
        fields[path] = Field(path, leaf.value, math.exp(logprob), math.exp(allowed), logprob)
    return fields


def _deciding(leaf: Leaf, data: bytes, offsets: list[int]) -> slice:
    """Returns the tokens that decide a leaf: all that hold a byte of it, since its quotes decide
    that it is a string and where it ends. The space before it counts too, as a lone one rules out
    " null" in favour of a digit. Only the token after a number tells 1 from 12."""
    start = leaf.start - data.endswith(b" ", 0, leaf.start)
    first, end = bisect_right(offsets, start) - 1, bisect_left(offsets, leaf.end)
    is_open = type(leaf.value) in (int, float) and offsets[end : end + 1] == [leaf.end]
    return slice(first, end + is_open)
