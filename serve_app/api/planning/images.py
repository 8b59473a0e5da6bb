"""The checks on a request's images that come before the tokenizer service decodes them."""

from collections.abc import Iterable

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
            problem = f"is an image, and the model {model.name!r} cannot see, because {reason}"
            raise files[0].refusal(problem, "model_cannot_see")
        for count, file in enumerate(files, 1):
            different.add(file)
            if max(count, len(different)) > settings.max_images:
                problem = f"is one image more than the limit of {settings.max_images}"
                raise file.refusal(problem, "too_many_images")
