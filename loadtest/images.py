"""Time questions about images: `/v1/choices`, in turns with a transformers loop.

    python -m loadtest.images [--seed 1 2 3] [--images 8] [--json]

Each image has 4 questions of 10 labels. The loop runs a question's prompt once, and all its labels
in one batch behind that cache. It starts `logprobe serve` for a model of SmolVLM's family. The exit
status is 1 if the two sides' logprobs differ, or unless the server's tower ran once for each image.
"""

import argparse
import base64
import io
import json
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import PIL.Image
import torch
from numpy.typing import NDArray
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoModelForImageTextToText, AutoProcessor

from loadtest import flags
from loadtest.processes import started_server
from loadtest.timing import timed
from logprobe_workers.checkpoints.checkpoint import fetch
from logprobe_workers.messages.options import ModelOptions

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_QUESTIONS = [f"Which colour is at the {side}?" for side in ("top", "bottom", "left", "right")]
_LABELS = ["Red", "Green", "Blue", "Yellow", "Purple", "Orange", "Pink", "Teal", "Maroon", "Beige"]
_PIXELS = 640, 480
_TOLERANCE = 2e-3

Logprobs = NDArray[np.float64]  # [images * questions, labels]
Side = Callable[[list[bytes], list[str]], Logprobs]  # of the files and the questions


def link_with_longest_edge(model: str, folder: Path, pixels: int) -> str:
    """Fills a folder with links to the model's files, and a processor that scales a picture to so
    many pixels. SmolVLM cuts it into tiles of 512."""
    for path in fetch(ModelOptions.model_validate({"model": model}), weights=True).iterdir():
        if path.name == "preprocessor_config.json":
            config = json.loads(path.read_text()) | {"size": {"longest_edge": pixels}}
            (folder / path.name).write_text(json.dumps(config))
        else:
            (folder / path.name).symlink_to(path.resolve())
    return str(folder)


def _files(seed: int, count: int) -> list[bytes]:
    """PNG files of coloured blocks."""
    files = []
    for colours in np.random.default_rng(seed).integers(256, size=(count, 3, 4, 3), dtype=np.uint8):
        picture = PIL.Image.fromarray(colours).resize(_PIXELS, PIL.Image.Resampling.NEAREST)
        picture.save(file := io.BytesIO(), "PNG")
        files.append(file.getvalue())
    return files


def _asked(image: dict[str, Any], question: str) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [image, {"type": "text", "text": question}]}]


def _by_the_server(http: httpx.Client, files: list[bytes], questions: list[str]) -> Logprobs:
    urls = (f"data:image/png;base64,{base64.b64encode(file).decode()}" for file in files)
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    items = [{"messages": _asked(part, question)} for part in parts for question in questions]
    reply = http.post("/v1/choices", json={"items": items, "choices": _LABELS}).raise_for_status()
    return np.array([[own["logprob"] for own in row["choices"]] for row in reply.json()["data"]])


class _Loop:
    def __init__(self, folder: str) -> None:
        self._processor = AutoProcessor.from_pretrained(folder, backend="pil")
        self._model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        labels = self._processor.tokenizer(
            [f" {label}" for label in _LABELS], padding=True, padding_side="right"
        )
        self._ids, self._mask = map(torch.tensor, (labels["input_ids"], labels["attention_mask"]))

    def __call__(self, files: list[bytes], questions: list[str]) -> Logprobs:
        pictures = (PIL.Image.open(io.BytesIO(file)) for file in files)
        return np.array([self._answer(picture, own) for picture in pictures for own in questions])

    @torch.inference_mode()
    def _answer(self, picture: PIL.Image.Image, question: str) -> list[float]:
        inputs = self._processor.apply_chat_template(
            _asked({"type": "image", "image": picture}, question),
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        prompt = self._model(**inputs, use_cache=True, logits_to_keep=1)
        prompt.cache.batch_repeat_interleave(len(_LABELS))
        later = self._model(self._ids[:, :-1], cache=prompt.cache).logits
        logits = torch.cat([prompt.logits.expand(len(_LABELS), -1, -1), later], 1)
        logprobs = logits.log_softmax(-1).gather(2, self._ids[..., None])[..., 0]
        totals: list[float] = (logprobs * self._mask).sum(1).tolist()
        return totals


def _tower_runs(http: httpx.Client) -> int:
    families = text_string_to_metric_families(http.get("/metrics").raise_for_status().text)
    counted = (own for own in families if own.name == "logprobe_engine_encoded_images")
    return int(sum(sample.value for family in counted for sample in family.samples))


def measure(
    http: httpx.Client, folder: str, seeds: list[int], images: int, tower_runs: Callable[[], int]
) -> dict[str, Any]:
    turns: list[tuple[str, Side]] = [("seconds", partial(_by_the_server, http))]
    turns.append(("peer_seconds", _Loop(folder)))
    figures: dict[str, Any] = {"seconds": [], "peer_seconds": [], "tower_runs": []}
    for _, side in turns:
        side(_files(max(seeds) + 1, 1), _QUESTIONS[:1])  # a warm-up
    difference = 0.0
    for seed in seeds:
        values, before = [], tower_runs()
        for name, side in turns:
            logprobs, seconds = timed(partial(side, _files(seed, images), _QUESTIONS))
            figures[name].append(seconds)
            values.append(logprobs)
        figures["tower_runs"].append(tower_runs() - before)
        difference = np.maximum(difference, np.abs(values[0] - values[1]).max())
        turns.reverse()
    sizes = {"images": images, "questions": len(_QUESTIONS), "labels": len(_LABELS)}
    return sizes | {"pixels": _PIXELS} | figures | {"largest_difference": float(difference)}


def _report(figures: dict[str, Any]) -> None:
    runs = zip(figures["seconds"], figures["peer_seconds"], figures["tower_runs"], strict=True)
    for ours, loop, tower in runs:
        times = f"logprobe {ours:.1f} s, the loop {loop:.1f} s: {loop / ours:.2f} times as fast"
        print(f"{times}; the tower ran {tower} times")
    print(f"largest difference in a logprob: {figures['largest_difference']:.1e}")


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = flags.create_parser("images", __doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--seed", type=int, nargs="+", default=[1], help="one run for each")
    parser.add_argument("--images", type=int, default=8)
    parser.add_argument("--longest-edge", type=int, default=512, help="pixels; 512 is one tile")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        folder = link_with_longest_edge(options.model, Path(scratch), options.longest_edge)
        served = [folder, "--device", "cpu", "--max-images", str(options.images)]
        with (
            started_server(served) as (url, _),
            httpx.Client(base_url=url, timeout=None, trust_env=False) as http,
        ):
            runs = partial(_tower_runs, http)
            figures = measure(http, folder, options.seed, options.images, runs)
    if options.json:
        print(json.dumps({"model": options.model, "longest_edge": options.longest_edge} | figures))
    else:
        _report(figures)
    is_shared = set(figures["tower_runs"]) == {options.images}
    return int(not (is_shared and figures["largest_difference"] <= _TOLERANCE))


if __name__ == "__main__":
    sys.exit(main())
