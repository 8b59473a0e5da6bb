"""Escapes CSV cells with a `'`, so that a spreadsheet does not run them as formulas."""

import re

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
_NUMBER = re.compile(r"\s*[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?")
_MEASURES = ("log_likelihood", "best_text", "prompt_token_count", "surprisal_bits")


def escape_formula(text: str) -> str:
    """Puts `'` before a formula, and before a text that looks like an escaped one."""
    return f"'{text}" if _is_formula(text.lstrip("'")) else text


def unescape_formula(cell: str) -> str:
    return cell.removeprefix("'") if _is_formula(cell.lstrip("'")) else cell


def has_results(header: list[str]) -> bool:
    """Whether `logprobe score` wrote the table. In any other, a `'` is part of the text."""
    names = set(header)
    if names & {f"logprobe.{key}" for key in (*_MEASURES, "line")}:
        return True
    result_fields = (name.removesuffix(".line") for name in names if name.endswith(".line"))
    return any(f"{field}.{key}" in names for field in result_fields for key in _MEASURES)


def _is_formula(text: str) -> bool:
    return bool(_FORMULA.match(text)) and not _NUMBER.fullmatch(text)
