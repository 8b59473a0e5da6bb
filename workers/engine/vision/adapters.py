"""Refuses images for an adapter that was trained with the vision tower, which takes no adapters."""

import asyncio

import safetensors.torch

from logprobe_workers.messages.adapters import Adapter
from logprobe_workers.messages.errors import RequestError

_MOST_REMEMBERED = 1024


class AdapterCheck:
    def __init__(self, parts: tuple[str, ...]) -> None:
        """`parts` are the names of the tower's modules."""
        self._parts = set(parts)
        self._changes: dict[str, str | None] = {}  # by digest

    async def check(self, adapter: Adapter) -> None:
        if adapter.digest not in self._changes:
            change = await asyncio.to_thread(self._first_change, adapter)
            if len(self._changes) >= _MOST_REMEMBERED:
                self._changes.clear()
            self._changes[adapter.digest] = change
        if (change := self._changes[adapter.digest]) is not None:
            raise RequestError(
                f"This adapter cannot take images, because it changes the vision tower ({change}), "
                "to which no adapter is applied. Merge it into the model to use it with images.",
                "model",
            )

    def _first_change(self, adapter: Adapter) -> str | None:
        """Names a tensor that changes the tower. Training on text leaves `lora_B` at zero there."""
        for name, tensor in sorted(safetensors.torch.load(adapter.read()[1]).items()):
            words = name.split(".")
            is_neutral = "lora_A" in words or ("lora_B" in words and not tensor.any())
            if not (self._parts.isdisjoint(words) or is_neutral):
                return name
        return None
