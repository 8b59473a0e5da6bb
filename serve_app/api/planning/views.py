"""Completes the views that a request asks for, from the model's vocabulary."""

from dataclasses import replace

import numpy as np

from logprobe_workers.messages.errors import RequestError, invalid
from logprobe_workers.messages.jobs import Ids, Views
from logprobe_workers.text.requests import EncodeRequest
from serve_app.api.planning.limits import check_ids, check_limit
from serve_app.api.planning.offload import off_loop_if_large
from serve_app.api.planning.requests import GenerationRequest, Input, ViewsRequest
from serve_app.api.planning.service import ServedModel
from serve_app.settings import Settings


async def plan_views(request: ViewsRequest, model: ServedModel, settings: Settings) -> Views:
    extra_ids: list[int] = []
    for tokens in request.extra_ids:
        ids = [
            await _one_token(token, tokens.param, model) if isinstance(token, str) else token
            for token in tokens.value
        ]
        check_ids(ids, model, tokens.param)
        extra_ids += ids
    size = sum(len(group.value) for group in request.groups if group.value is not None)
    check_limit(size, settings.max_group_ids, "groups", "ids")
    return replace(
        request.views,
        top_k=min(request.views.top_k, len(model.vocabulary)),
        nucleus_limit=0 if request.views.nucleus_p is None else settings.max_top_logprobs,
        extra_ids=tuple(extra_ids),
        hidden_width=model.engine.hidden_size if request.views.hidden_states else 0,
        groups=await off_loop_if_large(
            size, lambda: tuple(_distinct(group, model) for group in request.groups)
        ),
    )


async def plan_generated_views(
    request: GenerationRequest, model: ServedModel, settings: Settings
) -> Views:
    """The views of generated tokens, with what they are to show of the sampler and the routers."""
    views, sampling = await plan_views(request.views, model, settings), request.sampling
    if (request.logprobs_mode or settings.logprobs_mode) == "processed_logprobs":
        views = replace(views, processed=True, temperature=sampling.temperature or 1)
    asked = request.sampling_mask
    if sampling.truncates and (settings.return_sampling_mask if asked is None else asked):
        views = replace(views, sampling_mask=True)
    if request.routes_from is None:
        return views
    if not model.engine.experts_per_token:
        raise invalid(
            "return_routed_experts",
            "needs a mixture of experts whose layers each choose once, through transformers' "
            f"interface for experts, and {model.name!r} is none",
        )
    return replace(views, routed_experts=True)


def _distinct(group: Input[Ids | None], model: ServedModel) -> bytes:
    ids = model.vocabulary.word_starts if group.value is None else group.value
    check_ids(ids, model, group.param)
    return np.flatnonzero(np.bincount(ids)).astype(np.int32).tobytes()


async def _one_token(text: str, param: str, model: ServedModel) -> int:
    if ids := model.vocabulary.ids_by_piece.get(text.encode()):
        return ids[-1]  # of ids with the same bytes, the byte-fallback one comes first
    text = text[:200]
    request = EncodeRequest((text,), (param,), len(text), special_tokens=False, must_fit=False)
    [prompt] = await model.workers.encode(request)
    pieces = [model.spelling.names[token] for token in prompt.ids.tolist()]
    raise RequestError(f"`{param}`: {text!r} is not one token; its pieces are {pieces}.", param)
