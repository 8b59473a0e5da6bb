"""Reads a GGUF's metadata by type, and remembers what was read, so that the rest can be refused."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from logprobe_workers.checkpoints.gguf.header import quoted, refusal
from logprobe_workers.messages.errors import StartupError

Value = TypeVar("Value")


class Metadata:
    def __init__(self, path: Path, values: Mapping[str, Any], prefix: str = "") -> None:
        self._path, self._values, self._prefix = path, values, prefix
        self._read: set[str] = set()

    def section(self, name: str) -> "Metadata":
        """The keys under `name`, with none of them read yet."""
        return Metadata(self._path, self._values, f"{self._prefix}{name}.")

    def names(self) -> list[str]:
        own = (key for key in self._values if key.startswith(self._prefix))
        return [key.removeprefix(self._prefix) for key in own]

    def find(self, name: str, kind: type[Value]) -> Value | None:
        self._read.add(name)
        value = self._values.get(self._prefix + name)
        if kind is float and type(value) is int:
            value = float(value)
        is_finite = not isinstance(value, float) or math.isfinite(value)
        if value is not None and not (type(value) is kind and is_finite):
            raise self.unserved(name)
        return value

    def get(self, name: str, kind: type[Value], default: Value | None = None) -> Value:
        """The value of a key, which must be there unless it has a default."""
        if (value := self.find(name, kind)) is not None:
            return value
        if default is None:
            raise self.refusal(f"its metadata lacks {self._prefix}{name}")
        return default

    def positive(self, name: str, kind: type[Value], default: Value | None = None) -> Value:
        if (value := self.get(name, kind, default)) <= 0:  # type: ignore[operator]
            raise self.unserved(name)
        return value

    def expect(self, name: str, value: object) -> None:
        """Refuses the key unless it is absent or has this value."""
        if self.find(name, type(value)) not in (None, value):
            raise self.unserved(name)

    def ignore(self, *names: str) -> None:
        self._read.update(names)

    def refuse_unread(self, advice: str = "") -> None:
        if unread := [name for name in self.names() if name not in self._read]:
            key = quoted(self._prefix + unread[0])
            raise self.refusal(f"it sets {key}, which is not read and may change results{advice}")

    def unserved(self, name: str) -> StartupError:
        key = self._prefix + name
        value = self._values.get(key)
        shown = "an array" if hasattr(value, "shape") else quoted(value)
        return self.refusal(f"its {quoted(key)} is {shown}, which is not served")

    def refusal(self, reason: str) -> StartupError:
        return refusal(self._path, reason)
