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
from logprobe.scoring.batches import gather_ordered
from logprobe.scoring.json_leaves import Leaf, leaves_of
from logprobe.scoring.provenance import provenance_of
from logprobe.scoring.sampling import Prompt
from logprobe.transport.connection import Connection
from logprobe_workers.text.chat.conversation import without_thinking

# With free white space, a field's outer tokens would share their chance with other layouts.
_ONE_LAYOUT = {"whitespace_pattern": None, "whitespace_flexible": False}
_ONE_LAYOUT_SEPARATORS = {"item_separator": ", ", "key_separator": ": "}


def read_schema(given: Any) -> Json:
    """Returns a JSON schema, given one or a pydantic class."""
    schema = given.model_json_schema() if hasattr(given, "model_json_schema") else given
    if not isinstance(schema, Mapping):
        raise InputError("`schema` must be a JSON schema as a dictionary, or a pydantic class.")
    return {"x-guidance": _ONE_LAYOUT | _ONE_LAYOUT_SEPARATORS, **schema}


@dataclass(frozen=True)
class Extractor:
    connection: Connection
    schema: Json
    max_tokens: int | None
    variables: Json  # of the chat template

    async def extract(self, prompts: list[Prompt]) -> list[Extraction]:
        return await gather_ordered(map(self._extract, prompts), len(prompts))

    async def _extract(self, prompt: Prompt) -> Extraction:
        schema = {"name": "reply", "schema": self.schema, "strict": True}
        reply = await self.connection.post(
            "/v1/chat/completions",
            messages=prompt.messages,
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
    for path, leaf in leaves_of(text.encode()).items():
        own = entries[_deciding(leaf, offsets)]
        logprob = math.fsum(entry["logprob"] for entry in own)
        allowed = math.fsum(entry["allowed_logprob"] for entry in own)
        fields[path] = Field(path, leaf.value, math.exp(logprob), math.exp(allowed), logprob)
    return fields


def _deciding(leaf: Leaf, offsets: list[int]) -> slice:
    """Returns the tokens that decide a leaf: all that hold a byte of it, since its quotes decide
    that it is a string and where it ends. Only the token after a number tells 1 from 12."""
    first, end = bisect_right(offsets, leaf.start) - 1, bisect_left(offsets, leaf.end)
    is_open = type(leaf.value) in (int, float) and offsets[end : end + 1] == [leaf.end]
    return slice(first, end + is_open)
