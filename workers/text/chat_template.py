"""Renders conversations with the model's chat template."""

import os
import uuid
from pathlib import Path
from typing import Any

from workers.messages.errors import RequestError, StartupError
from workers.text.requests import Conversation

# Arguments of transformers' own function: a caller may set template variables, not these.
_RESERVED = frozenset(
    {
        *("conversation", "conversations", "messages", "chat_template", "tools", "documents"),
        *("add_generation_prompt", "continue_final_message", "tokenize", "tokenizer_kwargs"),
        *("padding", "truncation", "max_length", "return_tensors", "return_dict", "self"),
        "return_assistant_tokens_mask",
    }
)


class ChatTemplate:
    def __init__(self, tokenizer: Any, override: str | None) -> None:
        self._tokenizer = tokenizer
        own = tokenizer.chat_template
        own = own.get("default") if isinstance(own, dict) else own
        self.source: str | None = own if override is None else _read_override(override)

    def render(self, conversation: Conversation) -> str:
        if self.source is None:
            raise RequestError(
                "This model has no chat template. Use /v1/completions, or start the server with "
                "--chat-template.",
                "messages",
            )
        if reserved := _RESERVED & conversation.template_arguments.keys():
            raise RequestError(
                f"`chat_template_kwargs` may not set `{min(reserved)}`.", "chat_template_kwargs"
            )
        if conversation.continue_final_message:
            return self.around_final_message(conversation)[0]
        return self._apply(conversation, list(conversation.messages))

    def around_final_message(self, conversation: Conversation) -> tuple[str, str]:
        """The rendering up to the end of the last message's content, and what follows it."""
        # A mark after the content also shields trailing whitespace from templates that trim.
        mark = uuid.uuid4().hex
        *earlier, final = conversation.messages
        text = self._apply(conversation, [*earlier, final | {"content": final["content"] + mark}])
        before, found, after = text.partition(mark)
        if not found:
            raise RequestError(
                "The chat template leaves out the final message, so it cannot be continued.",
                "continue_final_message",
            )
        return before, after

    def _apply(self, conversation: Conversation, messages: list[dict[str, str]]) -> str:
        if "developer" not in (self.source or ""):
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages,
                chat_template=self.source,
                tokenize=False,
                add_generation_prompt=conversation.add_generation_prompt,
                **conversation.template_arguments,
            )
        except Exception as error:  # templates raise what they like
            raise RequestError(
                f"The model's chat template rejects these messages: {error}", "messages"
            ) from error
        return text


def _read_override(override: str) -> str:
    if os.path.isfile(override):  # unlike Path.is_file, this accepts a name of any length
        return Path(override).read_text(encoding="utf-8-sig")
    if "{" not in override:
        raise StartupError(f"chat_template {override!r} is neither a file nor a Jinja template.")
    return override
