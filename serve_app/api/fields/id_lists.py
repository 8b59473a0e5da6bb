"""A list of ids for each scored token of a prompt, as trainers send a student's best tokens."""

from dataclasses import dataclass
from itertools import chain
from typing import Annotated, Any

import numpy as np
from pydantic import PlainValidator

from logprobe_workers.messages.errors import RequestError
from logprobe_workers.messages.jobs import IdLists, Ids
from serve_app.api.fields.body import check_limit
from serve_app.api.fields.prompts import check_ids, parse_ids
from serve_app.api.planning.service import ServedModel, Service


@dataclass(frozen=True)
class Rows:
    counts: Ids
    ids: Ids  # end to end

    @property
    def widest(self) -> int:
        return int(self.counts.max(initial=0))

    def check(self, wanted: int, param: str, model: ServedModel, service: Service) -> None:
        if len(self.counts) != wanted:
            raise RequestError(
                f"`{param}` has {len(self.counts)} lists, and needs {wanted}: one for each token "
                "that is scored.",
                param,
            )
        check_limit(self.widest, service.settings.max_watch_tokens, param, "ids in one list")
        check_ids(self.ids, model, param)

    def from_position(self, start: int) -> IdLists:
        return IdLists(
            np.concatenate([np.zeros(start + 1, np.int64), self.counts.cumsum()]), self.ids
        )


def _parse(value: Any) -> Rows:
    if not isinstance(value, list) or not set(map(type, value)) <= {list}:
        raise ValueError("must be a list of lists of token ids")
    counts = np.fromiter(map(len, value), np.int64, len(value))
    return Rows(counts, parse_ids(list(chain.from_iterable(value))))


IdRows = Annotated[Rows, PlainValidator(_parse, json_schema_input_type=list[list[int]])]
