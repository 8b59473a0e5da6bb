"""Remembers what the processor made of recent files, so that a repeated image is not decoded."""

from dataclasses import replace
from operator import attrgetter
from threading import Condition

from cachetools import LRUCache, cached

from logprobe_workers.messages.errors import invalid_image
from logprobe_workers.messages.images import ImageFile
from logprobe_workers.text.images.decoding import decode
from logprobe_workers.text.images.processor import ImageProcessor, Processed

_INPUT_BYTES = 512 << 20  # they wait here until an engine's replica fetches them
_TEXT_BYTES = 16 << 20
_BYTES_PER_ENTRY = 1024


class ImageCache:
    """Takes files whose headers have been checked. Threads that want the same one share a run."""

    def __init__(self, processor: ImageProcessor) -> None:
        self.processor = processor
        key = attrgetter("digest")  # as a key, a file would keep its bytes
        whole = LRUCache[bytes, Processed](
            _INPUT_BYTES, lambda entry: _BYTES_PER_ENTRY + entry.image.input_bytes
        )
        texts = LRUCache[bytes, Processed](
            _TEXT_BYTES, lambda entry: _BYTES_PER_ENTRY + len(entry.text)
        )
        self.with_inputs = cached(whole, key, condition=Condition())(self._with_inputs)
        self.without_inputs = cached(texts, key, condition=Condition())(self._without_inputs)

    def _with_inputs(self, file: ImageFile) -> Processed:
        picture = decode(file)
        try:
            return self.processor.process(picture)
        except ValueError as error:
            size = f"{picture.width} x {picture.height} pixels"
            problem = f"has {size}, which the model's processor refuses: {str(error)[:200]}"
            raise invalid_image(file.param, problem.rstrip(".")) from error

    def _without_inputs(self, file: ImageFile) -> Processed:
        processed = self.with_inputs(file)
        return replace(processed, image=replace(processed.image, inputs={}))
