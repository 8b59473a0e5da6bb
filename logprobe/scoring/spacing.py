"""Warns of a space between a prompt and its choices that is likely stray or missing."""

import re

from logprobe.scoring.prompts import TextOrMessages, text_of

_LOW_TOTAL = 0.01
# Scripts that are written without spaces match neither.
_ENDS_A_WORD = re.compile(r"[A-Za-z0-9À-ԯ.,:;?!]")
_BEGINS_A_WORD = re.compile(r"[A-Za-z0-9À-ԯ]")


def spacing_warnings(prompt: TextOrMessages, choices: list[str], total_prob: float) -> list[str]:
    """Returns a warning or none. The relative probabilities would hide such a mistake."""
    if total_prob >= _LOW_TOTAL or prompt == "":  # whole texts are all unlikely
        return []
    if not isinstance(prompt, str):  # choices begin a reply, or go on with the assistant's words
        prompt = text_of(prompt[-1]) if prompt[-1]["role"] == "assistant" else ""
    last = prompt[-1:]
    if last in ("", " ", "\n") and all(re.match(r" \S", choice) for choice in choices):
        where = {"": "at the start of a reply", " ": "after another", "\n": "on a new line"}[last]
        cause = f"stray space: each begins with one, {where}"
    elif _ENDS_A_WORD.match(last) and all(map(_BEGINS_A_WORD.match, choices)):
        cause = "missing space: there is no space between the prompt and the choices"
    else:
        return []
    return [f"All choices together have less than {_LOW_TOTAL:.0%}, likely for a {cause}."]
