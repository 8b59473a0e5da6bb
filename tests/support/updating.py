"""Updates a runner's weights without an engine or an ingress."""

from functools import partial

import torch

from logprobe_workers.engine.startup.weights import empty_model, is_without_effect
from logprobe_workers.engine.updates.names import WeightNames
from logprobe_workers.engine.updates.updater import Rank, Updater
from logprobe_workers.messages.adapters import MemoryStore
from logprobe_workers.messages.weights import LiveState, Stage, WeightLog


def updater_of(runner, config):
    model = empty_model(type(config).from_dict(config.to_dict()), torch.float32)
    names = WeightNames(model, runner.weights.ties, partial(is_without_effect, model))
    return Updater(Rank(runner), names, runner.weights.obstacle)


def update(updater, source):
    log = WeightLog(MemoryStore(), "")
    updater.write(log, LiveState(tensors=updater.stage(Stage(log, "update", source))))
