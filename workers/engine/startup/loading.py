"""Loads a model and starts an engine on it."""

import gc
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from logprobe_workers.checkpoints.checkpoint import Checkpoint, open_checkpoint
from logprobe_workers.engine.core import EngineCore
from logprobe_workers.engine.grammar.compiler import GrammarCompiler
from logprobe_workers.engine.loop import Engine
from logprobe_workers.engine.pools import Costs, Pools
from logprobe_workers.engine.runners.runner import AdapterLoader, ModelRunner, Runner
from logprobe_workers.engine.startup.cpu import configure_cpu
from logprobe_workers.engine.startup.failures import as_startup_error
from logprobe_workers.engine.startup.hardware import Hardware, find_hardware
from logprobe_workers.engine.startup.resources import allocate, plan_pools
from logprobe_workers.engine.startup.selection import build_runner
from logprobe_workers.engine.startup.tuning import ReloadError
from logprobe_workers.engine.startup.vision import VisionStartup
from logprobe_workers.engine.startup.weights import (
    empty_model,
    held_type,
    is_without_effect,
    load_model,
    widening,
)
from logprobe_workers.engine.updates.names import WeightNames
from logprobe_workers.engine.updates.updater import Rank, Updater
from logprobe_workers.engine.vision.tower import Tower
from logprobe_workers.machine import release_free_memory
from logprobe_workers.messages.errors import StartupError
from logprobe_workers.messages.identity import digest_of
from logprobe_workers.messages.images import NO_VISION_TOWER
from logprobe_workers.messages.namespace import Namespace
from logprobe_workers.messages.options import ModelOptions
from logprobe_workers.messages.reports import EngineInfo
from logprobe_workers.text.tokens.loading import load_tokenizer

logger = logging.getLogger(__name__)

_FEATURES_SHARE = 1 / 32  # of the free memory
_MOST_FEATURE_TOKENS = 1 << 16
_NO_ROOM_FOR_THE_TOWER = (
    "its vision tower does not fit beside the cache that --max-model-len or --cache-slots asks for"
)


@dataclass
class LoadedModel:
    runner: ModelRunner
    tower: Tower | None
    cannot_see_because: str | None  # if it has no tower


def load_engine(options: ModelOptions, hardware: Hardware | None = None) -> Engine:
    checkpoint = open_checkpoint(options, weights=True)
    configure_cpu(options.threads)
    hardware = hardware or find_hardware(options)
    model = load_whole(checkpoint, options, hardware)
    allocate(runner := model.runner, fit_into_memory(model, checkpoint, options, hardware))
    info, tower = describe_model(model, checkpoint), model.tower
    return start_engine(runner, tower, runner.adapters, Rank(runner), info, checkpoint, options)


def fit_into_memory(
    model: LoadedModel, checkpoint: Checkpoint, options: ModelOptions, hardware: Hardware
) -> Pools:
    """Plans the pools. Where they cannot be had beside the tower, the model gives that up."""
    if model.tower is not None:
        with suppress(StartupError):
            return pools_for(model.runner, checkpoint, options, hardware, model.tower)
        model.tower, model.cannot_see_because = None, _NO_ROOM_FOR_THE_TOWER
    if model.cannot_see_because != NO_VISION_TOWER:
        gc.collect()  # a tower's modules refer to each other
        release_free_memory()
    pools = pools_for(model.runner, checkpoint, options, hardware)
    if model.cannot_see_because != NO_VISION_TOWER:
        logger.warning("%s takes no images, because %s.", options.model, model.cannot_see_because)
    return pools


def pools_for(
    runner: ModelRunner,
    checkpoint: Checkpoint,
    options: ModelOptions,
    hardware: Hardware,
    tower: Tower | None = None,
) -> Pools:
    """Plans the pools. Where memory is short, it says what half precision's cache would allow."""
    memory, span, feature_tokens = hardware.memory, runner.traits.sliding_window, 0
    if tower is not None:
        free = memory.free(options)
        feature_tokens = min(int(_FEATURES_SHARE * free) // tower.token_bytes, _MOST_FEATURE_TOKENS)
        left = free - feature_tokens * tower.token_bytes
        memory = replace(memory, free=lambda _: left)
        # The sliding-window pool has two spans, and keeps a quarter for a step's new tokens.
        span = span and max(span, 2 * tower.uncut_tokens)

    def plan(costs: Costs) -> Pools:
        pools = plan_pools(options, memory, costs, span, checkpoint.window)
        return replace(pools, feature_tokens=feature_tokens)

    def advice(window: int) -> str:
        if runner.costs.float32_cache:
            with suppress(StartupError):
                if (longer := plan(runner.costs.in_half_precision()).window) > window:
                    return f" With --dtype bfloat16, which is not exact, {longer} tokens fit."
        return ""

    try:
        pools = plan(runner.costs)
    except StartupError as error:
        raise StartupError(f"{error}{advice(0)}") from error
    if pools.window < checkpoint.window:
        logger.warning(
            "The context window is %d tokens, the longest that fits; the model's own is %d.%s",
            *(pools.window, checkpoint.window, advice(pools.window)),
        )
    return pools


def describe_model(model: LoadedModel, checkpoint: Checkpoint, ranks: int = 1) -> EngineInfo:
    runner = model.runner
    dtype, device = str(runner.backend.precision).removeprefix("torch."), runner.backend.device.type
    slots, window = runner.pools.slots, runner.pools.window
    contents = digest_of(checkpoint.contents.descriptions, checkpoint.contents.weights)
    no_slots = torch.arange(0, device=runner.backend.device)
    _, routed_layers, experts_per_token = runner.routed_experts(no_slots).shape
    return EngineInfo(
        *(dtype, device, runner.kind, runner.reason, slots, window, contents),
        quantization=checkpoint.quantization,
        varies_because=runner.varies_because,
        device_kind=runner.backend.kind,
        ranks=ranks,
        hidden_size=runner.hidden_states(no_slots).shape[1],
        routed_layers=routed_layers,
        experts_per_token=experts_per_token,
        cannot_see_because=model.cannot_see_because,
    )


def start_engine(
    runner: Runner,
    tower: Tower | None,
    adapters: AdapterLoader,
    rank: Rank,
    info: EngineInfo,
    checkpoint: Checkpoint,
    options: ModelOptions,
    create: Callable[..., Engine] = Engine,
) -> Engine:
    if runner.vocab_size != checkpoint.vocab_size:  # requests are checked against the config's
        raise StartupError(
            f"Cannot serve {options.model!r}: it has {runner.vocab_size} logits, but its config "
            f"says {checkpoint.vocab_size}."
        )
    release_free_memory()  # loading has converted and copied every weight
    tokenizer, vocabulary = load_tokenizer(checkpoint, options)
    step_tokens = options.step_tokens or runner.backend.step_tokens
    core = EngineCore(runner, step_tokens, options.max_sequences, tower)
    logger.info("%s: %s runner (%s)", options.model, info.runner, info.runner_reason)
    grammars = GrammarCompiler(tokenizer, vocabulary)
    namespace, idle = Namespace(info.identity), options.max_idle_loras
    updater = _updater(rank, checkpoint, options) if options.weight_updates else None
    return create(core, vocabulary, grammars, info.window, namespace, info, adapters, idle, updater)


def _updater(rank: Rank, checkpoint: Checkpoint, options: ModelOptions) -> Updater:
    if (weights := rank.runner.weights) is None:
        return Updater(rank, None, f"it is quantised with {checkpoint.quantization}")
    model = empty_model(checkpoint.config, torch.float32, options.trust_remote_code)
    names = WeightNames(model, weights.ties, partial(is_without_effect, model))
    return Updater(rank, names, weights.obstacle)


def load_runner(checkpoint: Checkpoint, options: ModelOptions, hardware: Hardware) -> ModelRunner:
    """Loads a model, and returns only its runner."""
    return load_whole(checkpoint, options, hardware).runner


def load_whole(
    checkpoint: Checkpoint,
    options: ModelOptions,
    hardware: Hardware,
    load: Callable[[Checkpoint, ModelOptions, Hardware], Any] = load_model,
) -> LoadedModel:
    with as_startup_error(options.model):
        try:
            return _checked(load(checkpoint, options, hardware), checkpoint, options, hardware)
        except ReloadError as error:
            logger.warning("%s is loaded again: %s.", options.model, str(error))
            part, note = error.part, str(error)
        gc.collect()  # the first copy's modules refer to each other
    model = load_whole(checkpoint, options, hardware.without(part), load)
    model.runner.reason += f"; {note}"
    return model


def _checked(
    model: Any, checkpoint: Checkpoint, options: ModelOptions, hardware: Hardware
) -> LoadedModel:
    vision, held = (
        VisionStartup(model, checkpoint, options, hardware),
        held_type(checkpoint, options),
    )
    runner = build_runner(model, checkpoint.window, hardware, held, vision.run_eager)
    if (note := widening(model)) is not None:
        runner.reason += f"; {note}"
    vision.check(runner)
    return LoadedModel(runner, vision.tower, vision.cannot_see_because)
