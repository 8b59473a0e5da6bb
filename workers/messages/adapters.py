"""A LoRA adapter as jobs name it. Its weights lie in a store that every replica can read."""

import json
from dataclasses import dataclass
from typing import Any, Protocol

from logprobe_workers.messages.adapter_config import AdapterConfig
from logprobe_workers.messages.errors import RequestError

_PART_BYTES = 16 << 20


class ByteStore(Protocol):
    """A key-value store that outlives a server's replicas. Any call may block."""

    def read(self, key: str) -> bytes | None: ...

    def write(self, key: str, value: bytes | memoryview, overwrite: bool = True) -> bool:
        """Stores the value, and returns whether the key is new."""

    def delete(self, key: str) -> bool:
        """Deletes the key, and returns whether it was there."""

    def keys(self, prefix: str) -> list[str]: ...


class MemoryStore:
    """A `ByteStore` for a server in one process. It keeps a view as it is, without a copy."""

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}

    def read(self, key: str) -> bytes | None:
        return self._values.get(key)

    def write(self, key: str, value: bytes | memoryview, overwrite: bool = True) -> bool:
        is_new = key not in self._values
        if is_new or overwrite:
            self._values[key] = value
        return is_new

    def delete(self, key: str) -> bool:
        return self._values.pop(key, None) is not None

    def keys(self, prefix: str) -> list[str]:
        return [key for key in list(self._values) if key.startswith(prefix)]


@dataclass(frozen=True)
class Adapter:
    digest: str  # of the weights and the config
    size: int  # of the weights' file
    key: str  # under which the file's parts are stored
    store: ByteStore

    def write(self, config: AdapterConfig, weights: bytes) -> None:
        self.store.write(f"{self.key}/config", config.to_json().encode())
        for start in range(0, self.size, _PART_BYTES):
            self.store.write(f"{self.key}/{start}", weights[start : start + _PART_BYTES])

    def read(self) -> tuple[AdapterConfig, bytes]:
        config = self.store.read(f"{self.key}/config")
        starts = range(0, self.size, _PART_BYTES)
        weights = b"".join(self.store.read(f"{self.key}/{start}") or b"" for start in starts)
        if config is None or len(weights) != self.size:
            raise RequestError("The adapter has been unloaded; try again.", "model", 503)
        return AdapterConfig.from_config(json.loads(config)), weights


def adapter_error(reason: str) -> RequestError:
    return RequestError(f"The adapter cannot be used: {reason}.", "lora_path")
