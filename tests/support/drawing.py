"""Sampling settings as the columns that a batch carries."""

import numpy as np

from workers.engine.batch import SETTINGS


def settings_of(samplings, seeds=None):
    settings = np.zeros(len(samplings), SETTINGS)
    for name in ("temperature", "top_p", "min_p", "top_k", "temperature_last"):
        settings[name] = [getattr(sampling, name) for sampling in samplings]
    settings["seed"] = np.arange(len(samplings)) if seeds is None else seeds
    return settings
