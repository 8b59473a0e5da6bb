"""A model's chat template, applied as it is."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from logprobe_workers.messages.errors import RequestError, StartupError
from logprobe_workers.text.chat.conversation import Json
from logprobe_workers.text.tokens.escaping import mask_stand_ins

# Arguments of transformers' own function: a caller may set template variables, not these.
_RESERVED = frozenset(
    {
        *("conversation", "conversations", "messages", "chat_template", "tools", "documents"),
        *("add_generation_prompt", "continue_final_message", "tokenize", "tokenizer_kwargs"),
        *("padding", "truncation", "max_length", "return_tensors", "return_dict", "self"),
        *("return_assistant_tokens_mask", "sanitize_control_tokens"),
    }
)
# transformers hands a template only plain data, so the clock is replaced in Jinja itself.
_PINNED_CLOCK = """{% macro strftime_now(pattern) %}{% if not pinned_date %}
{{ raise_exception('`date_string` or `template_time` must be a date, like "2025-01-31".') }}
{% endif %}{% set date = namespace(text=pattern) %}{% for directive, value in pinned_date %}
{% set date.text = date.text.replace(directive, value) %}
{% endfor %}{{ date.text }}{% endmacro %}
"""
_DIRECTIVES = [
    *(f"%{letter}" for letter in "aAbBcdDefFGhHIjmMpRSTuUVwWxXyYzZ"),
    *(f"%-{letter}" for letter in "dHIjmMS"),
]


class ChatTemplate:
    def __init__(
        self, tokenizer: Any, folder: Path, override: str | None, setting: str = "chat_template"
    ) -> None:
        self._tokenizer = tokenizer
        found = _saved_sources(tokenizer, folder) if override is None else _read(override, setting)
        named = found if isinstance(found, dict) else {"default": found}
        self.source: str | None = named.get("default")
        self.source_for_tools: str | None = named.get("tool_use", self.source)

    def apply(
        self,
        turns: list[Json],
        add_generation_prompt: bool,
        variables: Json,
        tools: Sequence[Json] = (),
        param: str = "messages",
        effort_param: str = "reasoning_effort",
    ) -> str:
        """Renders the turns. An error names the request field `param`, or `effort_param`."""
        if (source := self.source_for_tools if tools else self.source) is None:
            raise RequestError(
                "This model has no chat template. Use /v1/completions, or start the server with "
                "--chat-template.",
                param,
            )
        if reserved := _RESERVED & variables.keys():
            raise RequestError(
                f"`chat_template_kwargs` may not set `{min(reserved)}`.", "chat_template_kwargs"
            )
        # Llama's templates read `date_string`, and some of them have a fixed date without it.
        # `template_time` only sets the clock, so a template that does not ask that is unchanged.
        if (moment := variables.get("date_string", variables.get("template_time"))) is not None:
            source = _PINNED_CLOCK + source
            variables = variables | {"pinned_date": _directives(str(moment))}
        try:
            text: str = self._tokenizer.apply_chat_template(
                turns,
                tools=list(tools) or None,
                chat_template=source,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                **variables,
            )
        except Exception as error:  # a template can raise any exception
            reason = mask_stand_ins(str(error))  # it may quote a message
            if (effort := (others := dict(variables)).pop("reasoning_effort", None)) is not None:
                text = self.apply(turns, add_generation_prompt, others, tools, param)
                if effort == "none":  # the thinking switches already say so
                    return text
                message = f"The model's chat template rejects this `{effort_param}`: {reason}"
                raise RequestError(message, effort_param) from error
            raise RequestError(
                f"The model's chat template rejects these messages: {reason}", param
            ) from error
        return text


def _directives(date: str) -> list[tuple[str, str]]:
    for parse in (datetime.fromisoformat, lambda text: datetime.strptime(text, "%d %b %Y")):
        with suppress(ValueError):
            moment = parse(date)
            return [(directive, moment.strftime(directive)) for directive in _DIRECTIVES]
    return []


def _saved_sources(tokenizer: Any, folder: Path) -> Any:
    sources = tokenizer.chat_template
    # Multimodal checkpoints keep it for their processor, and the tokenizer does not look there.
    if sources is None and (path := folder / "chat_template.json").is_file():
        try:
            sources = json.loads(path.read_bytes())["chat_template"]
        except (ValueError, KeyError, TypeError) as error:
            raise StartupError(f"{path} holds no chat template.") from error
    return sources


def _read(override: str, setting: str) -> str:
    if os.path.isfile(override):  # unlike Path.is_file, this accepts a name of any length
        return Path(override).read_text(encoding="utf-8-sig")
    if "{" not in override:
        raise StartupError(f"{setting} {override!r} is neither a file nor a Jinja template.")
    return override
