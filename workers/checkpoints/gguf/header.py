"""Reads the header of one GGUF file: its metadata and its table of tensors.

The `gguf` package's reader takes many seconds over a large vocabulary, and believes every count.
"""

import hashlib
import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType
from numpy.typing import NDArray

from logprobe_workers.messages.errors import StartupError

# Far beyond any model's. They bound the time and memory that a false count can cost.
_MOST_HEADER_BYTES, _MOST_ITEMS, _MOST_ENTRIES = 1 << 28, 1 << 22, 1 << 16
_NUMBER_FORMATS: dict[int, str] = {
    GGUFValueType[name]: f"<{code}"
    for name, code in {
        **{"UINT8": "B", "UINT16": "H", "UINT32": "I", "UINT64": "Q", "BOOL": "?"},
        **{"INT8": "b", "INT16": "h", "INT32": "i", "INT64": "q", "FLOAT32": "f", "FLOAT64": "d"},
    }.items()
}
_LENGTH = struct.Struct("<Q")
_LFS_POINTER = b"version https://git-lfs"


def refusal(path: Path, reason: str) -> StartupError:
    return StartupError(f"Cannot serve {str(path)!r}: {reason}.")


def quoted(value: object) -> str:
    """A value from a file, short and on one line."""
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


@dataclass(frozen=True, repr=False)
class Strings:
    """An array of strings, left as it is stored, since only the tokenizer needs the large ones."""

    stored: bytes

    def decode(self) -> list[str]:
        strings, end = [], 0
        while end < len(self.stored):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(self.stored, end)[0]
            strings.append(self.stored[start:end].decode(errors="replace"))
        return strings

    def __repr__(self) -> str:
        return "an array of strings"


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies in a file. Each of its rows is a whole number of blocks."""

    path: Path
    offset: int
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # in torch's order, which is the reverse of the file's

    @property
    def nbytes(self) -> int:
        weights, size = GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // weights * size

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[np.uint8]:
        """The raw bytes, or that range of them."""
        size = (self.nbytes if stop is None else stop) - start
        return np.fromfile(self.path, np.uint8, size, offset=self.offset + start)


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]
    digest: str


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            if (start := file.read(len(_LFS_POINTER))) == _LFS_POINTER:
                raise refusal(path, "it is only a Git LFS pointer; run `git lfs pull`")
            if not start.startswith(b"GGUF"):
                raise refusal(path, "it is not a GGUF file")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Parser(path, data).header()
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from error


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data, self._at = path, data, 4
        self._end = min(len(data), _MOST_HEADER_BYTES)

    def header(self) -> Header:
        if (version := self._number("<I")) not in (2, 3):
            form = f"of GGUF version {version}" if version & 0xFFFF else "big-endian"
            raise refusal(self._path, f"it is {form}; little-endian versions 2 and 3 are read")
        tensor_count, key_count = self._count(_MOST_ENTRIES), self._count(_MOST_ENTRIES)
        metadata = {self._string(): self._value(self._number("<I")) for _ in range(key_count)}
        table = {name: entry for name, *entry in (self._entry() for _ in range(tensor_count))}
        if len(metadata) < key_count or len(table) < tensor_count:
            raise self._damaged("a name stands in it twice")
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
            raise self._damaged(f"its alignment is {quoted(alignment)}")
        start = self._at + -self._at % alignment
        tensors = {
            name: StoredTensor(self._path, start + offset, kind, shape)
            for name, (offset, kind, shape) in table.items()
        }
        self._check_places(tensors, start, alignment)
        return Header(metadata, tensors, hashlib.sha256(self._data[: self._at]).hexdigest())

    def _entry(self) -> tuple[Any, ...]:
        name, rank = self._string(), self._number("<I")
        if not 1 <= rank <= 4:
            raise self._damaged(f"{quoted(name)} has {rank} dimensions")
        shape = tuple(self._number("<Q") for _ in range(rank))[::-1]
        number, offset = self._number("<I"), self._number("<Q")
        if number not in GGML_QUANT_SIZES:
            raise refusal(self._path, f"{quoted(name)} has the unknown GGML type {number}")
        kind = GGMLQuantizationType(number)
        if 0 in shape or shape[-1] % GGML_QUANT_SIZES[kind][0]:
            raise self._damaged(f"the rows of {quoted(name)} are not whole blocks of {kind.name}")
        return name, offset, kind, shape

    def _check_places(self, tensors: dict[str, StoredTensor], end: int, alignment: int) -> None:
        """Checks that the tensors follow each other without gaps, as llama.cpp does. So a false
        type or shape shows."""
        for name, tensor in sorted(tensors.items(), key=lambda item: item[1].offset):
            if tensor.offset != end + -end % alignment:
                raise self._damaged(f"{quoted(name)} does not start where the tensor before ends")
            end = tensor.offset + tensor.nbytes
        if tensors and end > (size := len(self._data)):
            raise refusal(self._path, f"it is cut short, with {size:,} of its {end:,} bytes")

    def _value(self, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self._string()
        if kind != GGUFValueType.ARRAY:
            return self._number(self._format(kind))
        kind, count = self._number("<I"), self._count(_MOST_ITEMS)
        if kind == GGUFValueType.STRING:
            return self._strings(count)
        dtype = np.dtype(self._format(kind))
        return np.frombuffer(self._take(count * dtype.itemsize), dtype)

    def _format(self, kind: int) -> str:
        if kind not in _NUMBER_FORMATS:
            raise self._damaged(f"a value has the type {kind}")
        return _NUMBER_FORMATS[kind]

    def _strings(self, count: int) -> Strings:
        data, end, last = self._data, self._at, self._end - _LENGTH.size
        for _ in range(count):
            if end > last:
                raise self._overrun()
            end += _LENGTH.size + _LENGTH.unpack_from(data, end)[0]
        return Strings(self._take(end - self._at))

    def _string(self) -> str:
        return self._take(self._number("<Q")).decode(errors="replace")

    def _count(self, most: int) -> int:
        count: int = self._number("<Q")
        if count > most:
            raise self._damaged(f"it announces {count:,} entries")
        return count

    def _number(self, form: str) -> Any:
        return struct.unpack(form, self._take(struct.calcsize(form)))[0]

    def _take(self, size: int) -> bytes:
        if self._at + size > self._end:
            raise self._overrun()
        self._at += size
        return self._data[self._at - size : self._at]

    def _overrun(self) -> StartupError:
        return refusal(self._path, "it is cut short or damaged, since its header does not end")

    def _damaged(self, reason: str) -> StartupError:
        return refusal(self._path, f"its header is damaged, since {reason}")
