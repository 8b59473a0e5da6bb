"""Turns tensors that are named as in a checkpoint, or as in the model, into its parameters.

transformers' own rules do it, as they did when the model was loaded. They rename tensors, and for
some families split or join them, such as a mixture's experts.
"""

import re
from collections.abc import Callable, Container, Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from logprobe_workers.engine.updates.configs import check_config
from logprobe_workers.messages.weights import update_error

_LAST_NUMBER = re.compile(r"\d+(?=\.\D*$)")


@dataclass
class _Conversion:
    """The tensors so far from which a rule makes one or several parameters."""

    rule: Any
    parts: dict[str, tuple[str, Tensor]] = field(default_factory=dict)  # with the rule's pattern
    size: int = 0

    def missing(self) -> str | None:
        """Names a tensor that the rule needs, as far as those that are there show it."""
        counts = {}
        for pattern in self.rule.source_patterns:
            if not (names := [name for name, part in self.parts.items() if part[0] == pattern]):
                return str(pattern)
            found = [_LAST_NUMBER.search(name) for name in names] if "*" in pattern else []
            counts[names[0]] = {int(number[0]) for number in found if number}
        every = set(range(max(map(len, counts.values()))))
        for name, numbers in counts.items():
            if numbers and (absent := every - numbers):
                return _LAST_NUMBER.sub(str(min(absent)), name)
        return None


class WeightNames:
    def __init__(
        self, model: Any, ties: dict[str, str], is_without_effect: Callable[[str], bool]
    ) -> None:
        """`model` needs no values. `ties` names the first parameter that each is tied to."""
        self._model, self._ties, self._is_without_effect = model, ties, is_without_effect
        self._tied: dict[str, list[str]] = {}
        for name, first in ties.items():
            self._tied.setdefault(first, []).append(name)
        self._parameters = model.state_dict()
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]

    def first_of(self, name: str) -> str:
        """The name under which a parameter is stored, and all that are tied to it."""
        return self._ties.get(name, name)

    def check_whole(self, config: dict[str, Any], given: Container[str]) -> None:
        """Refuses another model's config, and its tensors if they leave any parameter as it was."""
        for name, _ in self._model.named_parameters():
            if self.first_of(name) not in given and not self._is_without_effect(name):
                hint = "only a mapping, or a folder without config.json, may hold some tensors"
                raise update_error(f"{name!r} is missing; {hint}")
        check_config(config, self._model.config)

    def tied_to(self, first: str) -> list[str]:
        return self._tied[first]

    def parameters(
        self, tensors: Iterable[tuple[str, Tensor]], is_checkpoint: bool
    ) -> Iterator[tuple[str, Tensor]]:
        """Yields each parameter once its tensors have come. A parameter's own name means that
        parameter, unless the tensors are a checkpoint's, or its shape is another."""
        pending: dict[str, _Conversion] = {}
        for name, tensor in tensors:
            own = self._parameters.get(name)
            is_own = not is_checkpoint and own is not None and own.shape == tensor.shape
            target, pattern = (name, None) if is_own else self._renamed(name)
            if target not in self._parameters:
                if not self._is_without_effect(name):
                    raise update_error(f"the model has no tensor {name[:200]!r}")
            elif pattern is None:
                yield target, tensor
            else:
                rule = next(x for x in self._converters if pattern in x.source_patterns)
                conversion = pending.setdefault(target, _Conversion(rule))
                conversion.parts[name] = pattern, tensor
                conversion.size += tensor.numel()
                # So that a mixture's experts are not all in memory at once.
                is_whole = conversion.size >= self._parameters[target].numel()
                if is_whole and len(rule.target_patterns) == 1:
                    yield from self._converted(target, pending.pop(target))
        for target, conversion in pending.items():
            yield from self._converted(target, conversion)

    def _renamed(self, name: str) -> tuple[str, str | None]:
        scope = self._model.base_model_prefix, self._parameters
        target, pattern = rename_source_key(name, self._renamings, self._converters, *scope)
        if target not in self._parameters and name in self._parameters:
            return name, None
        return target, pattern

    def _converted(self, target: str, conversion: _Conversion) -> Iterator[tuple[str, Tensor]]:
        if (missing := conversion.missing()) is not None:
            raise update_error(f"{missing!r} is missing, which is a part of {target!r}")
        rule = deepcopy(conversion.rule)
        for name in sorted(conversion.parts, key=dot_natural_key):
            rule.add_tensor(target, name, *conversion.parts[name])
        try:
            made = rule.convert(target, model=self._model, config=self._model.config)
        except (RuntimeError, ValueError, IndexError) as error:
            raise update_error(f"the tensors of {target!r} have the wrong shapes") from error
        for name, tensor in made.items():
            yield name, tensor[0] if isinstance(tensor, list) else tensor
