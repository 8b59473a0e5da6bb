"""Notes which experts a mixture's routers choose for each token, so that a trainer can replay them.

The choices follow a token's final hidden state in one row, and so are cached and evicted with it.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn

_LAYER_NUMBER = re.compile(r"\.(\d+)\.")


def experts_of(model: nn.Module) -> dict[str, Any]:
    """The modules that use transformers' interface for experts, by their paths."""
    return {path: x for path, x in model.named_modules() if hasattr(x, "is_transposed")}


class Routing:
    shape = (0, 0)  # layers, and experts for each token; zeros if the choices cannot be had

    def __init__(self, model: Any) -> None:
        """Watches the model's own pass of one token. Each layer may have one module of experts,
        which must get the numbers of equally many experts, once."""
        config = model.config.get_text_config()
        experts = experts_of(model)
        numbers = filter(None, map(_LAYER_NUMBER.search, experts))
        self._modules = {int(found[1]): experts[found.string] for found in numbers}
        # Under this plan of older transformers, a router gives each rank numbers of its own.
        plan = getattr(config, "base_model_ep_plan", None) or {}
        is_renumbered = distributed.is_initialized() and "ep_router" in plan.values()
        if not experts or len(self._modules) < len(experts) or is_renumbered:
            return
        token = torch.zeros((1, 1), dtype=torch.int64, device=model.device)
        with self._noting() as calls:
            model(token, use_cache=False)
        shapes: set[tuple[int, ...]] = {
            () if chosen is None else chosen.shape for _, chosen in calls
        }
        if len(shapes) == 1 and len(shape := shapes.pop()) == 2 and len(dict(calls)) == len(calls):
            self.shape = max(config.num_hidden_layers, max(self._modules) + 1), shape[1]

    @property
    def width(self) -> int:
        return self.shape[0] * self.shape[1]

    @contextmanager
    def watching(self) -> Iterator[Callable[[Tensor], Tensor]]:
        """A context for one pass. What it gives appends the choices to the pass's final hidden
        states: [tokens, hidden] -> [tokens, hidden + width]. A dense layer gets zeros."""

        def append(hidden: Tensor) -> Tensor:
            chosen, zeros = dict(calls), hidden.new_zeros((len(hidden), self.shape[1]))
            return torch.cat([hidden, *(chosen.get(x, zeros) for x in range(self.shape[0]))], 1)

        if not self.width:
            yield lambda hidden: hidden
            return
        with self._noting() as calls:
            yield append

    def hidden_states(self, pool: Tensor, slots: Tensor) -> Tensor:
        """Reads [slots, hidden] from a pool of the rows that `watching` makes."""
        return pool[:, : pool.shape[1] - self.width].index_select(0, slots)

    def routed_experts(self, pool: Tensor, slots: Tensor) -> Tensor:
        """Reads int32 [slots, layers, k] from such a pool."""
        chosen = pool[:, pool.shape[1] - self.width :].index_select(0, slots)
        return chosen.int().view(len(slots), *self.shape)

    @contextmanager
    def _noting(self) -> Iterator[list[tuple[int, Any]]]:
        """A context that lists, for each call of experts, its layer and its choices as floats."""
        calls: list[tuple[int, Any]] = []

        def note(layer: int, _module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            # Before `forward`, tensor parallelism has not yet renumbered the experts for a rank.
            has_numbers = len(arguments) > 1 and not arguments[1].is_floating_point()
            calls.append((layer, arguments[1].float() if has_numbers else None))

        with ExitStack() as hooks:
            for layer, module in self._modules.items():
                hooks.enter_context(module.register_forward_pre_hook(partial(note, layer)))
            yield calls
