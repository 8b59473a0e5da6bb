"""A checkpoint's own processor, which turns a picture into the model's inputs and placeholders.

It always runs on Pillow, since torchvision resizes to other values and need not be installed.
"""

import copy
import hashlib
import importlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import PIL.Image

from logprobe_workers.checkpoints.checkpoint import Checkpoint
from logprobe_workers.messages.images import NO_VISION_TOWER, CannotSeeError, Image

# The first insists on a package that only videos need. For an image they write the same text.
_SAME_FOR_IMAGES = {"SmolVLMProcessor": "Idefics3Processor"}
_OF_THE_TEXT = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


@dataclass(frozen=True)
class Processed:
    image: Image
    text: str  # takes the place of the token that the chat template writes for the image
    placeholders: int


class ImageProcessor:
    def __init__(self, checkpoint: Checkpoint, tokenizer: Any) -> None:
        """Raises `CannotSeeError` unless the checkpoint has a processor that works."""
        if checkpoint.gguf is not None:
            raise CannotSeeError("only the text model of a GGUF is read")
        if getattr(checkpoint.config, "vision_config", None) is None:
            raise CannotSeeError(NO_VISION_TOWER)
        files = ("preprocessor_config.json", "processor_config.json")
        if not any((checkpoint.path / name).is_file() for name in files):
            raise CannotSeeError(f"it has no {files[0]}")
        try:
            self._processor = _load(checkpoint, tokenizer)
            self.image_token: str = str(self._processor.image_token)
            self.placeholder_id: int = checkpoint.config.image_token_id
            self.placeholder: str = tokenizer.convert_ids_to_tokens(self.placeholder_id)
            self.sample = self._process(_sample_picture(), **self._in_one_tile)
        except Exception as error:  # a processor can raise any exception
            reason = " ".join(f"{type(error).__name__}: {error}".split())[:300]
            raise CannotSeeError(f"its processor cannot be used ({reason})") from error
        if not self.sample.placeholders:
            raise CannotSeeError("its tokenizer does not give the config's token for an image")

    @property
    def chat_template(self) -> str | None:
        saved: str | dict[str, str] | None = self._processor.chat_template
        return saved.get("default") if isinstance(saved, dict) else saved

    def process(self, picture: PIL.Image.Image) -> Processed:
        return self._process(picture)

    @property
    def _in_one_tile(self) -> dict[str, bool]:
        splits = getattr(self._processor.image_processor, "do_image_splitting", False)
        return {"do_image_splitting": False, "do_resize": False} if splits else {}

    def _process(self, picture: PIL.Image.Image, **options: bool) -> Processed:
        found = self._processor(
            images=[[picture]],
            text=[self.image_token],
            add_special_tokens=False,
            return_text_replacement_offsets=True,
            return_tensors="np",
            **options,
        )
        [[replaced]] = found.pop("text_replacement_offsets")
        inputs = {name: values for name, values in found.items() if name not in _OF_THE_TEXT}
        if "pixel_attention_mask" in inputs:  # as int64 it is two thirds of the pixels' size
            inputs["pixel_attention_mask"] = inputs["pixel_attention_mask"].astype(bool)
        digest = hashlib.sha256()
        for name, values in sorted(inputs.items()):
            digest.update(repr((name, values.dtype.str, values.shape)).encode())
            digest.update(np.ascontiguousarray(values).data)
        image = Image(digest.hexdigest(), inputs, sum(values.nbytes for values in inputs.values()))
        count = np.count_nonzero(found["input_ids"] == self.placeholder_id)
        return Processed(image, replaced["replacement"], int(count))


def _load(checkpoint: Checkpoint, tokenizer: Any) -> Any:
    transformers, folder = importlib.import_module("transformers"), checkpoint.path
    # By its full name: as an attribute of its package it would insist on torch.
    names = importlib.import_module("transformers.models.auto.processing_auto")
    name = names.PROCESSOR_MAPPING_NAMES[checkpoint.config.model_type]
    whole = getattr(transformers, _SAME_FOR_IMAGES.get(name, name))
    # Its other parts, such as the one for videos, need torchvision.
    kind: Any = type(name, (whole,), {"check_argument_for_proper_class": lambda *_: None})
    images = transformers.AutoImageProcessor.from_pretrained(
        folder, backend="pil", trust_remote_code=False
    )
    if images.backend != "pil":
        raise ValueError("it runs only on torchvision")
    saved, _ = kind.get_processor_dict(folder)
    parts = dict.fromkeys(kind.get_attributes())
    # A processor would add the tokens that it misses, and so change the tokenizer for text too.
    tokenizer = copy.copy(tokenizer)
    tokenizer.add_special_tokens = lambda *_: 0
    return kind.from_dict(saved | parts | {"image_processor": images, "tokenizer": tokenizer})


def _sample_picture() -> PIL.Image.Image:
    """Blocks of random colours, wider than high, so that a swap of rows and columns would show."""
    colours = np.random.default_rng(0).integers(256, size=(8, 12, 3), dtype=np.uint8)
    return PIL.Image.fromarray(colours).resize((96, 64), PIL.Image.Resampling.NEAREST)
