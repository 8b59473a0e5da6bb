"""`logprob_token_ids`: one list of ids for all positions, or a list for each of a prompt's."""

from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from pydantic import PlainValidator

from logprobe_workers.messages.errors import RequestError
from logprobe_workers.messages.jobs import Ids, Views
from logprobe_workers.text.tokens.decoding import Prompt
from serve_app.api.fields.body import check_limit
from serve_app.api.fields.prompts import check_ids, parse_ids
from serve_app.api.planning.service import ServedModel, Service

_PARAM = "logprob_token_ids"


def _parse(value: Any) -> Ids | list[Ids]:
    if isinstance(value, list) and value and isinstance(value[0], list):
        return [parse_ids(list(dict.fromkeys(parse_ids(ids).tolist()))) for ids in value]
    return parse_ids(value)


NamedIds = Annotated[
    Ids | list[Ids], PlainValidator(_parse, json_schema_input_type=list[int] | list[list[int]])
]


def listing_views(
    lists: list[Ids], prompt_views: Views | None, model: ServedModel, service: Service
) -> Views:
    if prompt_views is None:
        raise RequestError(
            f"`{_PARAM}` with a list for each position needs `echo` or `prompt_logprobs`.", _PARAM
        )
    check_limit(len(lists), model.window, _PARAM, "lists")
    check_limit(width := max(map(len, lists)), service.settings.max_watch_tokens, _PARAM, "ids")
    check_ids(np.concatenate(lists), model, _PARAM)
    return replace(prompt_views, listed=max(width, 1))


def listed_ids(lists: list[Ids], prompts: list[Prompt]) -> Ids:
    for prompt in prompts:
        if len(prompt.ids) != len(lists):
            raise RequestError(
                f"`{_PARAM}` has {len(lists)} lists, but a prompt has {len(prompt.ids)} tokens.",
                _PARAM,
            )
    counts = np.array([len(ids) for ids in lists])
    table = np.full((len(lists), max(counts.max(), 1)), -1)
    table[np.arange(table.shape[1]) < counts[:, None]] = np.concatenate(lists)
    return table
