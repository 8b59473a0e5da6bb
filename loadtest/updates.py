"""Time updates of the weights from a folder, and watch a server's memory over them.

    python -m loadtest.updates [--model NAME] [--updates 50] [--update-dtype float32]

It starts a server on the CPU, and sends two changed copies of the checkpoint in turns. Between
updates it reads such a copy and lays it out for the x86 kernels, which is the least that an update
must do. The exit status is 1 if the two copies do not give two sets of numbers, each time the same.
"""

import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import httpx
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from loadtest import flags
from loadtest.processes import process_tree, started_server
from logprobe_workers.checkpoints.checkpoint import fetch
from logprobe_workers.engine.kernels.x86.panels import pack_panels
from logprobe_workers.messages.options import ModelOptions

_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_COPIES = "ab"
_FILE = "model.safetensors"
_UPDATES_PER_LAYOUT = 3


def save_copies(model: str, root: Path) -> None:
    """Saves copies of the model's weights that differ in every tensor."""
    folder = fetch(ModelOptions.model_validate({"model": model}), weights=True)
    tensors = {k: x for file in folder.glob("*.safetensors") for k, x in load_file(file).items()}
    for name, factor in zip(_COPIES, (0.97, 1.03), strict=True):
        (root / name).mkdir()
        save_file({key: x * factor for key, x in tensors.items()}, root / name / _FILE)


def read_and_lay_out(file: Path, dtype: torch.dtype) -> list[torch.Tensor]:
    with safe_open(file, "pt") as opened:
        tensors = map(opened.get_tensor, opened.offset_keys())
        return [pack_panels(x.to(dtype)[None]) if x.ndim == 2 else x.float() for x in tensors]


def measure(url: str, pid: int, root: Path, updates: int, dtype: torch.dtype) -> bool:
    """Prints the figures, and returns whether the numbers were right."""
    seconds, layouts, memory, answers = [], [], [], []
    with httpx.Client(base_url=url, timeout=600, trust_env=False) as http:

        def post(path: str, **fields: object) -> Any:
            return http.post(path, json=fields).raise_for_status().json()

        for number in range(updates):
            name = _COPIES[number % 2]
            seconds.append(_timed(post, "/update_weights_from_disk", model_path=name))
            reply = post("/v1/logprobs", sequences=[{"ids": list(range(300, 310))}])
            answers.append((reply["system_fingerprint"], *reply["logprobs"]))
            memory.append(sum(each.memory_info().rss for each in process_tree(pid)) / 2**20)
            print(f"{number + 1}: {seconds[-1]:.2f} s, {memory[-1]:.0f} MiB", file=sys.stderr)
            if number % _UPDATES_PER_LAYOUT == 0:
                layouts.append(_timed(read_and_lay_out, root / name / _FILE, dtype))
    update, layout, part = median(seconds), median(layouts), max(1, updates // 5)
    print(f"an update: {update:.2f} s; reading and laying out: {layout:.2f} s", end="; ")
    print(f"ratio {update / layout:.2f}")
    print(f"resident MiB: {median(memory[:part]):.0f} in the first {part} updates", end=", ")
    print(f"{median(memory[-part:]):.0f} in the last, {max(memory):.0f} at most")
    return len(set(answers)) == 2 and answers[0][1:] != answers[1][1:]


def _timed(work: Callable[..., object], *arguments: object, **keywords: object) -> float:
    began = time.perf_counter()
    _result = work(*arguments, **keywords)  # freeing it is no part of the work
    return time.perf_counter() - began


def main(arguments: Sequence[str] | None = None) -> int:
    parser = flags.create_parser("updates", __doc__)
    parser.add_argument("--model", default=_MODEL, help="Hugging Face id or folder")
    parser.add_argument("--updates", type=int, default=50, help="how many, and at least 2")
    parser.add_argument("--update-dtype", default="float32", choices=["float32", "bfloat16"])
    options = parser.parse_args(arguments)
    if options.updates < 2:
        parser.error("--updates must be at least 2")
    with tempfile.TemporaryDirectory() as root:
        save_copies(options.model, Path(root))
        served = [options.model, "--device", "cpu", "--cache-slots", "256", "--weight-updates"]
        served += ["--weights-root", root, "--update-dtype", options.update_dtype]
        with started_server(served) as (url, pid):
            dtype = getattr(torch, options.update_dtype)
            return int(not measure(url, pid, Path(root), options.updates, dtype))


if __name__ == "__main__":
    sys.exit(main())
