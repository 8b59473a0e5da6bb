"""Computes an image's features by transformers' own code, in float32 and one block at a time.

Each call has one image, or one of its tiles, and nothing else. So the features have the same bits
whatever other requests there are.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from logprobe_workers.engine.kernels.interface import Array, Backend, Context, Executable
from logprobe_workers.engine.kernels.program import Buffer, Linear, Matrix, Program, View
from logprobe_workers.engine.runners.stored_weights import multiplying_with, stored
from logprobe_workers.engine.scheduling.images import ImageRules
from logprobe_workers.engine.vision.families import Family
from logprobe_workers.messages.images import Image, PlacedImage
from logprobe_workers.messages.jobs import Ids

_ROWS_AT_ONCE = 8192  # of a product, whose kernel has scratch memory for each


class Tower:
    def __init__(self, model: Any, family: Family) -> None:
        """`model` is a multimodal base model, of whose modules only `family.parts` are needed."""
        self._model, self.family = model, family
        self._backend: Backend | None = None
        self.blocks = [x for x in model.modules() if isinstance(x, GradientCheckpointingLayer)]
        text = model.config.get_text_config()
        self._token_cost = text.num_hidden_layers * _block_cost(text.hidden_size)
        levels = 1 + len(getattr(model.config.vision_config, "deepstack_visual_indexes", ()))
        self.token_bytes = 4 * levels * text.hidden_size
        # Of an image that one step must feed whole.
        self.uncut_tokens = model.config.mm_tokens_per_image if family.attends_both_ways else 0
        for block in self.blocks:
            block.register_forward_hook(self._pause)
        self._grid_positions = lru_cache(64)(self._positions_in)
        has_axes = hasattr(model, "get_rope_index")
        self.rules = ImageRules(
            family.attends_both_ways, self._rope_positions if has_axes else None
        )

    def use(self, backend: Backend) -> None:
        """Gives the linear layers to the backend's kernels, which take their weights."""
        self._backend = backend
        if backend.executor is None:
            return
        executor = backend.executor()
        for layer in self._model.modules():
            if type(layer) is nn.Linear:
                program = executor.compile(_linear_program(layer))
                vars(layer)["forward"] = partial(_linear, program, Context(backend.precision))
                layer._parameters["weight"] = None

    def begin(self, image: Image) -> "TowerRun":
        return TowerRun(partial(self._features, image))

    def _features(self, image: Image) -> Tensor:
        """[tokens, 1 + depth, hidden]"""
        inputs = image.inputs
        if not self.family.has_tiles:
            return self._encode(inputs)
        tiles = range(inputs["pixel_values"].shape[1])
        return torch.cat([self._encode({n: x[:, [t]] for n, x in inputs.items()}) for t in tiles])

    def _encode(self, inputs: Mapping[str, Array]) -> Tensor:
        assert self._backend is not None
        tensors = {n: torch.tensor(x, device=self._backend.device) for n, x in inputs.items()}
        with multiplying_with(self._backend):
            output = self._model.get_image_features(**tensors, return_dict=True)
        levels = [output.pooler_output, *(output.get("deepstack_features") or ())]
        # A level is a tensor, or has one for each image.
        rows = [level if isinstance(level, Tensor) else level[0] for level in levels]
        return torch.stack([level.flatten(0, -2) for level in rows], dim=1)

    def _pause(self, _: nn.Module, __: Any, output: Tensor) -> None:
        if isinstance(run := getcurrent(), TowerRun):
            patches, width = output.shape[:-1].numel(), output.shape[-1]
            run.pause(patches * (_block_cost(width) + 2 * patches * width) / self._token_cost)

    def _rope_positions(self, placed: PlacedImage) -> Ids:
        [grid] = placed.image.inputs["image_grid_thw"].tolist()
        return self._grid_positions(tuple(grid), len(placed.positions))

    def _positions_in(self, grid: tuple[int, ...], tokens: int) -> Ids:
        all_image = torch.ones((1, tokens), dtype=torch.int64, device="cpu")
        positions, _ = self._model.get_rope_index(
            all_image, mm_token_type_ids=all_image, image_grid_thw=all_image.new_tensor([grid])
        )
        return np.array(positions[:, 0].tolist())


class TowerRun(greenlet):
    """The tower's work on one image. Its stack is kept while the engine's steps go on, so it
    belongs to the thread that began it."""

    def advance(self) -> float | Tensor:
        """Runs one more block, and returns about how many prompt tokens would have cost as much.
        After the last one it returns the features."""
        self.parent = getcurrent()
        with torch.inference_mode(), _exact_convolutions():
            result: float | Tensor = self.switch()
        return result

    def pause(self, cost: float) -> None:
        assert self.parent is not None
        self.parent.switch(cost)


@contextmanager
def first_block_only(tower: Tower) -> Iterator[None]:
    """A context in which all later blocks pass their input on. They have the first one's code, so
    start-up checks the tower at a fraction of its cost."""
    for block in tower.blocks[1:]:
        vars(block)["forward"] = lambda hidden_states, *_, **__: hidden_states
    try:
        with _exact_convolutions():
            yield
    finally:
        for block in tower.blocks[1:]:
            del vars(block)["forward"]


def _exact_convolutions() -> Any:
    """By default cuDNN rounds a convolution's float32 operands to ten bits."""
    return torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)


def _block_cost(width: int) -> int:
    """The multiplications for one token in a usual transformer block, without its attention."""
    return 12 * width**2


def _linear_program(layer: nn.Linear) -> Program:
    sizes = layer.in_features, layer.out_features
    inputs, outputs = (View(Buffer(size), 0, (1, size), (size, 1)) for size in sizes)
    bias = None if layer.bias is None else layer.bias.detach()[None]
    node = Linear(outputs, (inputs,), Matrix(stored(layer.weight).detach()[None]), bias)
    return Program((inputs.buffer,), (node,), outputs.buffer)


def _linear(program: Executable, context: Context, inputs: Tensor) -> Tensor:
    parts = [program([rows], context) for rows in inputs.flatten(0, -2).split(_ROWS_AT_ONCE)]
    outputs = parts[0] if len(parts) == 1 else torch.cat(parts)
    return outputs.unflatten(0, inputs.shape[:-1])
