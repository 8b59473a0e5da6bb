"""Enables as many of the accelerated parts as leave a runner's numbers right, and records which.

Usually all do, and one comparison shows it. Otherwise they are added one at a time.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from logprobe_workers.engine.runners.runner import ModelRunner
from logprobe_workers.engine.startup.failures import one_line
from logprobe_workers.engine.startup.hardware import Hardware
from logprobe_workers.engine.startup.parts import Part, with_parts

logger = logging.getLogger(__name__)


class ReloadError(Exception):
    """A part that took the model's weights is at fault: load the model again without that part."""

    def __init__(self, part: str, reason: str) -> None:
        super().__init__(f"{part} failed: {reason}")
        self.part = part


def enable_parts(
    runner: ModelRunner, hardware: Hardware, compare: Callable[[], None]
) -> list[Part]:
    """Gives the runner the parts that pass their checks, and returns them. `compare` raises if the
    runner's numbers are not the model's; if it does so even without any part, so does this."""
    failures: dict[str, str] = {}

    def check_alone(parts: list[Part]) -> None:
        backend = with_parts(hardware.backend, parts)
        if (check := parts[-1].check) is not None:
            with torch.inference_mode():
                check(backend, runner)

    def check_in_use(parts: list[Part]) -> None:
        backend = with_parts(hardware.backend, parts)
        if backend.precision != torch.float32:  # its noise could hide a fault
            runner.use(replace(backend, precision=torch.float32, graphs=None))
            compare()
        runner.use(backend)
        compare()
        for part in parts:
            if part.check_last is not None:
                part.check_last(runner)

    def passing(
        parts: list[Part], check: Callable[[list[Part]], None], kept: list[Part]
    ) -> list[Part]:
        for part in parts:
            if part not in kept and part.needs in (None, *(other.name for other in kept)):
                failure = _failure(partial(check, [*kept, part]), hardware)
                if failure is None:
                    kept.append(part)
                else:
                    logger.warning("The engine runs without %s: %s.", part.name, failure)
                    failures[part.name] = failure
        return kept

    parts = passing(list(hardware.parts), check_alone, [])
    if _failure(partial(check_in_use, parts), hardware) is not None:
        taken = [part for part in parts if part.is_irreversible]
        least = [x for x in parts if x in taken or x.name in (part.needs for part in taken)]
        if not taken:
            check_in_use([])
        elif (failure := _failure(partial(check_in_use, least), hardware)) is not None:
            raise ReloadError(taken[-1].name, failure)
        kept = passing(parts, check_in_use, least)
        check_in_use(parts := [part for part in parts if part in kept])
    if parts and runner.kind == "packed":  # a plain runner's reason is why it is not packed
        runner.reason += f", with {hardware.title} ({', '.join(part.name for part in parts)})"
    runner.reason += "".join(f"; {name} failed: {why}" for name, why in failures.items())
    return parts


def _failure(check: Callable[[], None], hardware: Hardware) -> str | None:
    """Runs the check, and returns why it failed on this or another rank, if it did."""
    try:
        check()
    except Exception as error:
        logger.debug("A start-up check failed.", exc_info=error)
        hardware.agree(error)
        return one_line(error)
    return None if hardware.agree(None) else "it fails on another rank"
