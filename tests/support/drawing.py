"""Sampling settings as the columns that a batch carries."""

import copy

import numpy as np

from logprobe_workers.engine.batch import SETTINGS


def settings_of(samplings, seeds=None):
    settings = np.zeros(len(samplings), SETTINGS)
    for name in ("temperature", "top_p", "min_p", "top_k", "temperature_last"):
        settings[name] = [getattr(sampling, name) for sampling in samplings]
    settings["seed"] = np.arange(len(samplings)) if seeds is None else seeds
    return settings


class NeverTwice:
    """Stands in for a grammar, whose mask depends on the token before."""

    def __init__(self, size):
        self.size, self.last = size, None

    def deep_copy(self):
        return copy.copy(self)

    def compute_bitmask(self):
        return bytes([sum(1 << token for token in range(self.size) if token != self.last)])

    def consume_token(self, token):
        self.last = token
        return True

    def is_error(self):
        return False

    is_stopped = is_accepting = is_error
