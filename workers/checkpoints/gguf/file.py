"""A GGUF model as its header describes it, whether it is one file or a split set."""

import re
from dataclasses import dataclass
from pathlib import Path

from logprobe_workers.checkpoints.gguf.header import StoredTensor, quoted, read_header, refusal
from logprobe_workers.checkpoints.gguf.metadata import Metadata

_PART = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<end>\.(?i:gguf))")


@dataclass(frozen=True)
class GgufFile:
    metadata: Metadata
    tensors: dict[str, StoredTensor]
    header_digests: tuple[str, ...]


def part_names(name: str) -> list[str]:
    """The names of all files of the split set that this one belongs to, or else only its own."""
    if (part := _PART.fullmatch(name)) is None or not int(part["count"]):
        return [name]
    numbers = range(1, int(part["count"]) + 1)
    return [f"{part['stem']}-{number:05}-of-{part['count']}{part['end']}" for number in numbers]


def part_paths(path: Path) -> list[Path]:
    return [path.with_name(name) for name in part_names(path.name)]


def read_gguf(path: Path) -> GgufFile:
    parts = part_paths(path)
    if path != parts[0]:
        raise refusal(path, f"it is a later part of a split set; name {parts[0].name}")
    if missing := [part.name for part in parts if not part.is_file()]:
        raise refusal(path, f"its split set lacks {missing[0]}")
    headers = [read_header(part) for part in parts]
    for number, (part, header) in enumerate(zip(parts, headers, strict=True)):
        split = Metadata(part, header.metadata)
        place = split.get("split.no", int, 0) + 1, split.get("split.count", int, 0) or 1
        if place != (number + 1, len(parts)):
            ending = "-{:05}-of-{:05}.gguf".format(*place)
            raise refusal(part, f"by its header, its name must end in {ending}")
    metadata = Metadata(path, headers[0].metadata)
    tensors: dict[str, StoredTensor] = {}
    for header in headers:
        if twice := tensors.keys() & header.tensors.keys():
            raise refusal(path, f"two parts of its split set hold {quoted(min(twice))}")
        tensors |= header.tensors
    if (count := metadata.get("split.tensors.count", int, len(tensors))) != len(tensors):
        raise refusal(path, f"its split set holds {len(tensors)} tensors in place of {count}")
    return GgufFile(metadata, tensors, tuple(header.digest for header in headers))
