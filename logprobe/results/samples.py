"""What `generate` gives for each sample."""

from dataclasses import dataclass, field

import numpy as np

from logprobe.aliases import Floats, Integers, Json


@dataclass(frozen=True, eq=False, kw_only=True)
class Sample:
    """One continuation. Its arrays have a row for each generated token, an end token included."""

    text: str
    finish_reason: str
    prompt_ids: Integers = field(repr=False)
    ids: Integers = field(repr=False)
    logprobs: Floats = field(repr=False)  # the model's own
    sampling_logprobs: Floats = field(repr=False)  # in the distribution that each was drawn from
    sampling_mask: list[list[int]] | None = field(repr=False)  # the ids that each could have been
    weight_versions: list[Json] | None = field(repr=False)  # `version`, from `start` up to `end`

    def to_dict(self) -> Json:
        return {
            name: x.tolist() if isinstance(x, np.ndarray) else x for name, x in vars(self).items()
        }
