"""Plans a comparison without loading any weights: checks the models, and cuts the text."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING

from more_itertools import constrained_batches

from logprobe.comparing.inputs import Reading, Text, open_rows
from logprobe.comparing.models import ComparedModel
from logprobe.comparing.spool import Spool
from logprobe.comparing.windows import Batch, WindowCutter
from logprobe.errors import LogprobeError
from logprobe.scoring.conversations import TOOLS_IGNORED
from logprobe.scoring.texts import window_and_stride

if TYPE_CHECKING:
    from logprobe.comparing.models import ComparedTokenizer

_BATCH_TOKENS, _BATCH_WINDOWS = 8192, 256


@dataclass(frozen=True, kw_only=True)
class Plan:
    models: list[ComparedModel]  # the base first
    sizes: list[int]  # in bytes
    tokenizer: "ComparedTokenizer"  # the base's
    batches: Spool[Batch]
    token_count: int
    window_count: int
    window: int
    stride: int | None  # this and the start token apply only to texts
    start_token: str | None
    warnings: list[str]


def plan_comparison(
    models: list[ComparedModel],
    text: Text,
    reading: Reading,
    window: int | None,
    stride: int | None,
    start_token: str | int,
    cleanup: ExitStack,
) -> Plan:
    base, *others = models
    batches: Spool[Batch] = Spool(cleanup)
    with open_rows(text, reading) as (rows, notes):
        tokenizer = base.load_tokenizer()
        shared_window = min(tokenizer.window, *(_window_of(x, base, tokenizer) for x in others))
        window, stride = window_and_stride(window, stride, shared_window)
        with base.naming_errors():
            cutter = WindowCutter(tokenizer, window, stride, start_token)
        for batch in constrained_batches(
            cutter.cut(rows), _BATCH_TOKENS, _BATCH_WINDOWS, lambda x: len(x.ids), strict=False
        ):
            batches.append(batch)
    if not (window_count := sum(map(len, batches))):
        raise LogprobeError("`text` has no token to score.")
    longest = max(len(x.ids) for batch in batches for x in batch)
    start_id = cutter.start_id if cutter.has_texts else None
    return Plan(
        models=[model.sized_for(longest, shared_window) for model in models],
        sizes=[model.fetch_weights() for model in models],
        tokenizer=tokenizer,
        batches=batches,
        token_count=sum(x.token_count for batch in batches for x in batch),
        window_count=window_count,
        window=window,
        stride=stride if cutter.has_texts else None,
        start_token=None if start_id is None else tokenizer.token_names[start_id],
        warnings=notes + [TOOLS_IGNORED] * cutter.ignores_tools,
    )


def _window_of(model: ComparedModel, base: ComparedModel, expected: "ComparedTokenizer") -> int:
    """Returns a model's window, or refuses it because its vocabulary is not the base's."""
    tokenizer = model.load_tokenizer()
    if (difference := expected.vocabulary_difference(tokenizer)) is not None:
        pair = f"{base.name!r} and {model.name!r}"
        raise LogprobeError(f"{pair} do not share a vocabulary: {difference}.")
    return tokenizer.window
