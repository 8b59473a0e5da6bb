"""Where a language model takes an image's features, and which positions its RoPE takes."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn


class ImageInputs:
    def __init__(self, model: Any) -> None:
        config = model.config
        sections = (getattr(module, "mrope_section", ()) for module in model.modules())
        self.rope_axes = 3 if any(len(section or ()) == 3 for section in sections) else 1
        # The modules whose outputs get a level of the features each. Qwen3.5's text class has no
        # trace of its tower but its RoPE.
        self._takers: list[nn.Module] = []
        if config.get_text_config() is not config or self.rope_axes > 1:
            self._takers.append(model.get_input_embeddings())
        tower = getattr(config, "vision_config", None)
        if depth := len(getattr(tower, "deepstack_visual_indexes", None) or ()):
            self._takers += model.get_decoder().layers[:depth]

    @property
    def levels(self) -> int:
        """How many rows of features an image's token has: 0 if the model takes only text."""
        return len(self._takers)

    def position_ids(self, positions: Tensor) -> Tensor:
        """[tokens] or [tokens, axes] -> the model's argument, for a batch of one"""
        return positions.view(1, -1) if self.rope_axes == 1 else positions.T[:, None]

    @contextmanager
    def injecting(self, inject: Callable[[int, Tensor], None]) -> Iterator[None]:
        """A context in which `inject` gets each level, and the [tokens, hidden] to change. It runs
        after the hooks that exist already, such as an adapter's."""

        def hook(level: int, _module: nn.Module, _inputs: Any, output: Tensor) -> None:
            inject(level, output[0])

        with ExitStack() as hooks:
            for level, module in enumerate(self._takers):
                hooks.enter_context(module.register_forward_hook(partial(hook, level)))
            yield
