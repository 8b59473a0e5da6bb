"""Computes an image's features by transformers' own code, in float32.

Each call has one image, or one of its tiles, and nothing else. So the features have the same bits
whatever other requests there are.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from logprobe_workers.engine.kernels.interface import Array, Backend
from logprobe_workers.engine.runners.stored_weights import multiplying_with
from logprobe_workers.engine.scheduling.images import ImageRules
from logprobe_workers.engine.vision.families import Family
from logprobe_workers.engine.vision.layers import install_attention, install_linear
from logprobe_workers.engine.vision.run import TowerRun
from logprobe_workers.messages.images import Image, PlacedImage
from logprobe_workers.messages.jobs import Ids

_SQUARES_PER_LAYER = 12  # a usual layer's weights, in units of the hidden size squared


class Tower:
    def __init__(self, model: Any, family: Family) -> None:
        """`model` is a multimodal base model, of whose modules only `family.parts` are needed."""
        self._model, self.family = model, family
        self.blocks = [x for x in model.modules() if isinstance(x, GradientCheckpointingLayer)]
        config, text = model.config, model.config.get_text_config()
        self._token_cost = text.num_hidden_layers * _SQUARES_PER_LAYER * text.hidden_size**2
        levels = 1 + len(getattr(config.vision_config, "deepstack_visual_indexes", None) or ())
        self.token_bytes = 4 * levels * text.hidden_size  # of the features
        # The size of an image that one step must feed whole.
        self.uncut_tokens = config.mm_tokens_per_image if family.attends_both_ways else 0
        self._grid_positions = lru_cache(64)(self._positions_in)
        rope_positions = self._rope_positions if hasattr(model, "get_rope_index") else None
        self.rules = ImageRules(family.attends_both_ways, rope_positions)

    def use(self, backend: Backend) -> None:
        """Switches to the backend's kernels, for good. No run may begin before this."""
        self.backend = backend  # whose precision may still change
        install_linear(self._model, lambda: self.backend)
        install_attention(getattr(self._model, self.family.parts[0]))

    def begin(self, image: Image) -> TowerRun:
        """A run whose result is the features, [tokens, 1 + depth, hidden]."""
        return TowerRun(partial(self._features, image.inputs), self._token_cost)

    @contextmanager
    def first_block_only(self) -> Iterator[None]:
        """A context in which all later blocks pass their input on. They have the first one's code,
        so start-up checks the tower at a fraction of its cost."""
        for block in self.blocks[1:]:
            vars(block)["forward"] = lambda hidden_states, *_, **__: hidden_states
        try:
            yield
        finally:
            for block in self.blocks[1:]:
                del vars(block)["forward"]

    def _features(self, inputs: Mapping[str, Array]) -> Tensor:
        if not self.family.has_tiles:
            return self._encode(inputs)
        count = inputs["pixel_values"].shape[1]
        tiles = ({name: x[:, [tile]] for name, x in inputs.items()} for tile in range(count))
        return torch.cat(list(map(self._encode, tiles)))

    def _encode(self, inputs: Mapping[str, Array]) -> Tensor:
        tensors = {name: torch.tensor(x, device=self.backend.device) for name, x in inputs.items()}
        with multiplying_with(self.backend):
            output = self._model.get_image_features(**tensors, return_dict=True)
        levels = [output.pooler_output, *(output.get("deepstack_features") or ())]
        # A level is a tensor, or has one for each image.
        rows = [level if isinstance(level, Tensor) else level[0] for level in levels]
        return torch.stack([level.flatten(0, -2) for level in rows], dim=1)

    def _rope_positions(self, placed: PlacedImage) -> Ids:
        [grid] = placed.image.inputs["image_grid_thw"].tolist()
        return self._grid_positions(tuple(grid), len(placed.positions))

    def _positions_in(self, grid: tuple[int, ...], tokens: int) -> Ids:
        all_image = torch.ones((1, tokens), dtype=torch.int64, device="cpu")
        positions, _ = self._model.get_rope_index(
            all_image, mm_token_type_ids=all_image, image_grid_thw=all_image.new_tensor([grid])
        )
        return np.array(positions[:, 0].tolist())
