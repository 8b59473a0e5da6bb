"""What the tokenizer service needs for prompts with images: a processor, and its chat template."""

from dataclasses import replace
from typing import Any

from logprobe_workers.checkpoints.checkpoint import Checkpoint
from logprobe_workers.messages.errors import invalid
from logprobe_workers.messages.identity import model_changed
from logprobe_workers.messages.images import CannotSeeError, Image
from logprobe_workers.messages.options import ModelOptions
from logprobe_workers.text.chat.conversation import Conversation
from logprobe_workers.text.chat.rendering import Renderer
from logprobe_workers.text.chat.template import ChatTemplate
from logprobe_workers.text.images.cache import ImageCache
from logprobe_workers.text.images.placing import ImagePlacer
from logprobe_workers.text.images.processor import ImageProcessor
from logprobe_workers.text.preprocessor import Preprocessor
from logprobe_workers.text.requests import EncodeChoicesRequest, EncodeRequest


class Sight:
    def __init__(
        self, checkpoint: Checkpoint, tokenizer: Any, options: ModelOptions, for_text: Renderer
    ) -> None:
        """Raises `CannotSeeError` unless there is a processor, and a template that shows images."""
        processor = ImageProcessor(checkpoint, tokenizer)
        self._cache = ImageCache(processor)
        self._renderer = self._for_text = for_text
        # Some checkpoints' tokenizers have another template, which is only for text.
        if options.chat_template is options.tokenizer is None and processor.chat_template:
            template = ChatTemplate(tokenizer, checkpoint.path, processor.chat_template)
            self._renderer = Renderer(template)
        if processor.image_token not in self._renderer.probes.prompt_with_an_image:
            raise CannotSeeError("it has no chat template that shows an image")

    def placer(self, request: EncodeRequest | EncodeChoicesRequest) -> ImagePlacer:
        return ImagePlacer(self._cache, request.images, request.max_image_pixels)

    def seeing(self, processor: Preprocessor, placer: ImagePlacer) -> Preprocessor:
        return replace(processor, renderer=self._renderer, placer=placer)

    def check_tools(self, source: object) -> None:
        """Refuses the tools and calls that only the template for text would show."""
        if isinstance(source, Conversation) and source.uses_tools:
            own, usual = self._renderer.probes, self._for_text.probes
            drops_calls = usual.written_call and not own.written_call
            if drops_calls or (usual.shows_tools and not own.shows_tools):
                raise invalid(source.param, "has images, whose chat template would drop the tools")

    def with_inputs(self, image: Image) -> Image:
        """Returns an image of a job with its inputs, which any replica can make again."""
        assert image.file is not None
        if (whole := self._cache.with_inputs(image.file).image) != image:
            raise model_changed()
        return whole
