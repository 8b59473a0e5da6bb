"""The prompt with an image on which start-up compares the engine with eager transformers."""

from typing import Any

import numpy as np

from logprobe_workers.checkpoints.checkpoint import Checkpoint
from logprobe_workers.messages.images import Images, PlacedImage
from logprobe_workers.messages.jobs import Ids
from logprobe_workers.text.images.processor import ImageProcessor


def sample_prompt(checkpoint: Checkpoint, tokenizer: Any) -> tuple[Ids, Images]:
    """Returns a short text, a small image, and more text. Raises `CannotSeeError` unless the
    checkpoint has a processor that works."""
    processor = ImageProcessor(checkpoint, tokenizer)
    text = f"The picture {processor.sample.text} is white and black."
    ids = np.array(tokenizer(text)["input_ids"], np.int64)
    positions = np.flatnonzero(ids == processor.placeholder_id)
    return ids, (PlacedImage(processor.sample.image, positions),)
