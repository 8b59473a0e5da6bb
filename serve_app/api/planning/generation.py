"""Plans a generation: the one way from a `GenerationRequest` to its job, for every dialect."""

import math
import secrets
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from logprobe_workers.messages.errors import invalid, too_long
from logprobe_workers.messages.images import Images, outside_spans
from logprobe_workers.messages.jobs import GenerationJob, IdLists, Sampling, Views
from logprobe_workers.text.replies.stopping import with_hidden_stops
from serve_app.api.planning.limits import check_ids, check_limit, check_reply_size
from serve_app.api.planning.prompts import encode_prompts, join_prompts
from serve_app.api.planning.requests import (
    GenerationRequest,
    Input,
    PromptInput,
    ReplySize,
    ScoreFrom,
    TextOptions,
)
from serve_app.api.planning.running import Generation
from serve_app.api.planning.service import ServedModel, Service
from serve_app.api.planning.turns import as_chat_turn, plan_splitting
from serve_app.api.planning.views import plan_generated_views, plan_views
from serve_app.api.replies.usage import TokenCounts
from serve_app.settings import Settings


async def plan(request: GenerationRequest, service: Service) -> Generation:
    """Checks the request, tokenises its prompts, and makes its whole job."""
    model, settings = await service.resolve(request.model, request.adapter), service.settings
    _check_sampler(request, model, settings)
    _check_extra_ids(request, model, settings)
    request = as_chat_turn(request, model, settings)
    sampling = await _sampling(request, model, settings)
    views = await plan_generated_views(request, model, settings)
    prompt_views = await _prompt_views(request, model, settings)

    inputs = await join_prompts(request.prompts, request.text, model, settings)
    prompts = await encode_prompts(inputs, _text_options(request, model), model, settings)
    scored = [
        _scored(given, len(prompt.ids)) for given, prompt in zip(inputs, prompts, strict=True)
    ]
    images = [prompt.images for prompt in prompts]
    lists = list(map(_extra_ids, inputs, scored, images))
    size = _prompts_size(request, prompt_views, scored, lists)
    max_tokens = _max_tokens(request, views, scored, size, model, settings)
    stops, grammar, splitting = await plan_splitting(request, prompts[0], model)
    if request.eos != "ignore":
        stops = replace(stops, token_ids=stops.token_ids | model.vocabulary.eos_ids)

    model, weights = await model.with_newest_weights()
    run = [at for at, positions in enumerate(scored) if positions or not request.skips_unscored]
    job = GenerationJob(
        prompts=tuple(prompts[at].ids for at in run),
        starts=tuple(scored[at].start for at in run),
        extra_ids=tuple(lists[at] for at in run),
        max_tokens=tuple(max_tokens[at] for at in run),
        samples=request.samples,
        prompt_views=prompt_views,
        views=views,
        sampling=sampling,
        stops=with_hidden_stops(stops, model.vocabulary),
        grammar=grammar,
        stream=request.stream,
        salt=secrets.token_hex(16) if request.salt is None else request.salt,
        adapter=model.adapter,
        seeds=tuple(inputs[at].seed for at in run),
        mask_limit=settings.max_reported_values,
        weights=weights,
        images=tuple(images[at] for at in run) if any(images) else (),
    )
    counts = TokenCounts(sum(len(p.ids) for p in prompts), reasoning=0 if splitting else None)
    prompts, as_alternatives = [prompts[at] for at in run], request.extra_ids_are_alternatives
    return Generation(job, model, prompts, scored, counts, splitting, as_alternatives, images)


def prompt_temperature(sampling: Sampling, settings: Settings) -> float:
    """The temperature of prompt values in the forms that trainers read, if none is asked for."""
    return (settings.temper_prompt_logprobs and sampling.temperature) or 1


def _check_sampler(request: GenerationRequest, model: ServedModel, settings: Settings) -> None:
    sampling, prefix, grammar = request.sampling, request.sampling_prefix, request.grammar
    check_ids([token for token, _ in sampling.logit_bias], model, f"{prefix}logit_bias")
    check_ids(sampling.allowed_ids or (), model, f"{prefix}allowed_token_ids")
    check_ids(request.stops.token_ids, model, f"{prefix}stop_token_ids")
    if grammar is not None:
        check_limit(
            len(grammar.source.encode()), settings.max_grammar_bytes, grammar.param, "bytes"
        )


def _check_extra_ids(request: GenerationRequest, model: ServedModel, settings: Settings) -> None:
    """Checks each field's lists once, however many prompts share them."""
    fields = {p.extra_ids.param: p.extra_ids.value for p in request.prompts if p.extra_ids}
    for param, lists in fields.items():
        check_limit(lists.longest, settings.max_watch_tokens, param, "ids in one list")
        check_ids(lists.ids, model, param)


async def _sampling(request: GenerationRequest, model: ServedModel, settings: Settings) -> Sampling:
    """Adds the biases that need the vocabulary: those of texts, and a ban on end-of-text ids."""
    if not request.text_biases and request.eos != "ban":
        return request.sampling
    param, biases = f"{request.sampling_prefix}logit_bias", dict(request.sampling.logit_bias)
    texts = [PromptInput(text, param) for text, _ in request.text_biases]
    encoded = await encode_prompts(texts, TextOptions(special_tokens=False), model, settings)
    check_limit(sum(len(text.ids) for text in encoded), len(model.vocabulary), param, "tokens")
    for text, (_, bias) in zip(encoded, request.text_biases, strict=True):
        for token in text.ids.tolist():
            biases[token] = biases.get(token, 0.0) + bias
    if request.eos == "ban":
        biases |= dict.fromkeys(model.vocabulary.eos_ids, -math.inf)
    return replace(request.sampling, logit_bias=tuple(biases.items()))


async def _prompt_views(
    request: GenerationRequest, model: ServedModel, settings: Settings
) -> Views | None:
    if request.prompt_views is None:
        return None
    views = await plan_views(request.prompt_views, model, settings)
    if request.prompt_follows_sampler:
        return replace(views, temperature=prompt_temperature(request.sampling, settings))
    return views


def _text_options(request: GenerationRequest, model: ServedModel) -> TextOptions:
    if (truncation := request.text.truncation) is None or truncation.tokens != -1:
        return request.text
    # A `max_tokens` as large as the window means "to its end", not "drop the prompt".
    is_open_ended = request.max_tokens is None or request.max_tokens >= model.window
    room = model.window - (1 if is_open_ended else request.max_tokens or 0)
    return replace(request.text, truncation=replace(truncation, tokens=room))


def _scored(given: PromptInput, length: int) -> range:
    position, least_tokens, param = given.score_from or ScoreFrom()
    if length < least_tokens:
        raise invalid(param, f"lies beyond the end of `{given.param}`, which has {length} tokens")
    return range(min(position, length), length)


def _extra_ids(given: PromptInput, scored: range, images: Images) -> IdLists | None:
    if given.extra_ids is None:
        return None
    lists, param = given.extra_ids.value, given.extra_ids.param
    start = scored.start if lists.start is None else lists.start
    if images and lists.start is None:
        lists = _around_images(lists, outside_spans(images, scored), param)
    if len(lists.counts) != (wanted := scored.stop - start):
        each = f"one for each token of `{given.param}` from position {start}"
        raise invalid(param, f"has {len(lists.counts)} lists, and needs {wanted}: {each}")
    return lists if lists.start is not None else replace(lists, start=start)


def _around_images(lists: IdLists, has_row: NDArray[np.bool_], param: str) -> IdLists:
    """Makes a list for each row into one for each position, of which an image's are empty."""
    if len(lists.counts) != (wanted := has_row.sum()):
        each = "one for each scored token that is not an image's"
        raise invalid(param, f"has {len(lists.counts)} lists, and needs {wanted}: {each}")
    counts = np.zeros(len(has_row), np.int64)
    counts[has_row] = lists.counts
    return replace(lists, counts=counts)


def _prompts_size(
    request: GenerationRequest,
    views: Views | None,
    scored: list[range],
    lists: list[IdLists | None],
) -> ReplySize:
    """What the prompts add to the reply."""
    if views is not None and request.scored_size is not None:
        return request.scored_size(views, sum(map(len, scored)))
    per_token = int(request.repeats_prompt) if views is None else views.values_per_token
    if request.extra_ids_are_alternatives:
        per_token += max(max(1, prompt.longest) for prompt in lists if prompt is not None)
    return ReplySize(sum(positions.stop for positions in scored) * request.samples * per_token)


def _max_tokens(
    request: GenerationRequest,
    views: Views,
    scored: list[range],
    size: ReplySize,
    model: ServedModel,
    settings: Settings,
) -> list[int]:
    """Cuts `max_tokens` to the window for each prompt, and checks the size of the whole reply."""
    lengths, wanted = [positions.stop for positions in scored], request.max_tokens
    if wanted != 0 and not request.allows_full_window and (longest := max(lengths)) >= model.window:
        param = request.prompts[lengths.index(longest)].param
        raise too_long(longest, model.window, param, ", which leaves no room to generate")
    per_token = request.samples * views.values_per_token
    if wanted is None:
        wanted = max(1, (settings.max_reported_values - size.values) // (per_token * len(lengths)))
    max_tokens = [min(wanted, max(1, model.window - length)) for length in lengths]
    size = size._replace(values=size.values + per_token * sum(max_tokens))
    if request.routes_from is not None:
        routed = _routed_bytes(request, request.routes_from, lengths, max_tokens, model)
        size = size._replace(binary_bytes=size.binary_bytes + routed)
    check_reply_size(size, settings, request.param)
    return max_tokens


def _routed_bytes(
    request: GenerationRequest,
    start: Input[int],
    lengths: list[int],
    max_tokens: list[int],
    model: ServedModel,
) -> int:
    if start.value > (shortest := min(lengths)):
        raise invalid(start.param, f"lies beyond the end of a prompt of {shortest} tokens")
    rows = request.samples * (sum(lengths) + sum(max_tokens) - len(lengths))
    return 4 * rows * model.engine.routed_layers * model.engine.experts_per_token
