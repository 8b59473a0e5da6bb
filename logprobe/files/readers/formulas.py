"""The `'` that keeps a spreadsheet from running a cell of our CSV as a formula, and its removal."""

import re

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
_NUMBER = re.compile(r"\s*[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?")
_MEASURES = ("log_likelihood", "best_text")


def guarded(text: str) -> str:
    """A text that already looks guarded gets another `'`, so that `unguarded` gives it back."""
    return f"'{text}" if _is_formula(text.lstrip("'")) else text


def unguarded(cell: str) -> str:
    return cell.removeprefix("'") if _is_formula(cell.lstrip("'")) else cell


def has_results(header: list[str]) -> bool:
    """Whether a table is our own output. In any other, a `'` belongs to its text."""
    names = set(header)
    if names & {f"logprobe.{key}" for key in (*_MEASURES, "line")}:
        return True
    result_fields = (name.removesuffix(".line") for name in names if name.endswith(".line"))
    return any(f"{field}.{key}" in names for field in result_fields for key in _MEASURES)


def _is_formula(text: str) -> bool:
    return bool(_FORMULA.match(text)) and not _NUMBER.fullmatch(text)
