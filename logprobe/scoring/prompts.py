"""Builds the messages of a prompt: with a system's, a begun reply, images, or no content."""

from typing import Any

from logprobe.aliases import Json
from logprobe.errors import InputError
from logprobe.scoring.images import image_part, image_weight, is_image_part

TextOrMessages = str | list[Json]


def text_of(message: Json) -> str:
    content: Any = message.get("content")
    if isinstance(content, list):
        parts = (part for part in content if isinstance(part, dict) and not is_image_part(part))
        return "\n".join(str(part.get("text") or "") for part in parts)
    return content if isinstance(content, str) else ""


def images_in(messages: list[Json]) -> list[Json]:
    return [part for message in messages for part in _parts(message) if is_image_part(part)]


def characters_in(prompt: TextOrMessages) -> int:
    """Returns what a prompt counts for in a batch."""
    if isinstance(prompt, str):
        return len(prompt)
    return sum(map(len, map(text_of, prompt))) + sum(map(image_weight, images_in(prompt)))


def as_chat(
    prompt: TextOrMessages, system: str | None = None, prefill: str | None = None
) -> list[Json]:
    """Returns messages, of which a text is the user's. `prefill` begins the assistant's reply."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    if prefill and messages and messages[-1]["role"] == "assistant":
        raise InputError("The messages end with the assistant's, so no reply is left to prefill.")
    opening = [] if system is None else [{"role": "system", "content": system}]
    return opening + messages + ([{"role": "assistant", "content": prefill}] if prefill else [])


def with_images(prompt: TextOrMessages, images: object) -> list[Json]:
    """Returns messages with an image, or a list of them, before the user's last words."""
    messages = as_chat(prompt)
    parts = list(map(image_part, images if isinstance(images, list | tuple) else [images]))
    at = _last_from_user(messages)
    messages[at] = messages[at] | {"content": parts + _parts(messages[at])}
    return messages


def without_content(messages: list[Json], text: str) -> list[Json]:
    """Returns the messages with `text` in place of each image in the user's last message, or else
    in place of all that it says."""
    at = _last_from_user(messages)
    parts, content = _parts(messages[at]), [{"type": "text", "text": text}]
    if any(map(is_image_part, parts)):
        content = [content[0] if is_image_part(part) else part for part in parts]
    return [*messages[:at], messages[at] | {"content": content}, *messages[at + 1 :]]


def _parts(message: Json) -> list[Any]:
    if isinstance(content := message.get("content"), list):
        return content
    return [{"type": "text", "text": content}] if content else []


def _last_from_user(messages: list[Json]) -> int:
    places = [at for at, message in enumerate(messages) if message["role"] == "user"]
    if not places:
        raise InputError("No message has the role 'user'.")
    return places[-1]
