"""The checks on a request's images that come before the tokenizer service decodes them."""

from collections.abc import Iterable

from logprobe_workers.messages.errors import RequestError
from logprobe_workers.messages.images import ImageFile
from logprobe_workers.text.requests import images_of
from serve_app.api.planning.service import ServedModel
from serve_app.settings import Settings


def check_images(sources: Iterable[object], model: ServedModel, settings: Settings) -> None:
    """Refuses images for a model that cannot see, and too many. Prompts may share an image, which
    then counts once."""
    different: set[ImageFile] = set()
    for files in filter(None, map(images_of, sources)):
        if (reason := model.cannot_see_because) is not None:
            param = files[0].param
            message = f"`{param}` is an image, and {model.name!r} cannot see, because {reason}."
            raise RequestError(message, param, code="model_cannot_see")
        for count, file in enumerate(files, 1):
            different.add(file)
            if max(count, len(different)) > (limit := settings.max_images):
                message = f"`{file.param}` is one more than the limit of {limit} images."
                raise RequestError(message, file.param, code="too_many_images")
