"""The tensors of a quantised checkpoint's folder."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from logprobe_workers.checkpoints.contents import WEIGHT_FILES, first_weight_file
from logprobe_workers.checkpoints.formats.weight import FormatError, Weight


class StoredTensors(dict[str, Tensor]):
    """The tensors by their names, mapped from the files for their shapes and types. A mapped page
    that is touched stays in the process's memory, so `read` goes past the mapping."""

    def __init__(self, folder: Path) -> None:
        if (first := first_weight_file(folder)) is None or not (folder / first).is_file():
            raise FormatError(f"it has no {first or WEIGHT_FILES[0]}")
        files = {first}
        if first.endswith(".index.json"):
            files = set(json.loads((folder / first).read_bytes())["weight_map"].values())
        self._places: dict[str, tuple[Path, int]] = {}
        for path in (folder / file for file in sorted(files)):
            self.update(load_state_dict(str(path)))
            if path.suffix == ".safetensors":
                self._places |= {name: (path, start) for name, start in _starts(path).items()}

    def read(self, name: str) -> Tensor:
        """A copy of the tensor in memory of its own."""
        if name not in self._places:
            return self[name].clone()
        (path, start), mapped = self._places[name], self[name]
        data = torch.empty(mapped.nbytes, dtype=torch.uint8, device="cpu")
        with path.open("rb") as file:
            file.seek(start)
            if file.readinto(data.numpy().data) != len(data):
                raise FormatError(f"{path.name} is cut short")
        return data.view(mapped.dtype).view(mapped.shape) if len(data) else mapped.clone()

    def weight(
        self,
        name: str,
        shape: Sequence[int],
        parts: Sequence[str],
        convert: Callable[..., Tensor],
        widened_for: str | None = None,
    ) -> Weight:
        """The weight that `convert` makes of those stored tensors, in that order."""

        def read() -> Tensor:
            return convert(*map(self.read, parts)).view(*shape)

        size = sum(self[part].nbytes for part in parts)
        return Weight(name, tuple(shape), read, size, tuple(parts), widened_for=widened_for)

    def plain_weight(self, name: str) -> Weight:
        shape, size = tuple(self[name].shape), self[name].nbytes
        return Weight(name, shape, lambda: self.read(name), size, (name,), is_quantized=False)


def _starts(path: Path) -> dict[str, int]:
    """Where each tensor begins in a safetensors file, whose library has checked its header."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        return {name: file.tell() + entry["data_offsets"][0] for name, entry in header.items()}
