"""Plans a comparison without loading any weights: checks the models, and cuts the text."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from more_itertools import constrained_batches

from logprobe.comparing.inputs import Reading, Text, open_rows
from logprobe.comparing.models import ComparedModel
from logprobe.comparing.spool import Spool
from logprobe.comparing.windows import Batch, WindowCutter
from logprobe.errors import LogprobeError
from logprobe.results.display import printable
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


class _Traits(NamedTuple):
    """What may differ between models that share a vocabulary."""

    name: str
    window: int
    logit_count: int
    start_id: int | None
    chat_template: str | None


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
        traits = [_traits_of(model, base, tokenizer) for model in others]
        shared_window = min(tokenizer.window, *(other.window for other in traits))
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
    highest_id = max(int(x.ids.max()) for batch in batches for x in batch)
    warnings = notes + [TOOLS_IGNORED] * cutter.ignores_tools
    for other in traits:
        if highest_id >= other.logit_count:
            raise LogprobeError(f"{other.name!r} has no token {highest_id}, which the text needs.")
        warnings += _differences(other, tokenizer, cutter, start_token == "auto")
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
        warnings=warnings,
    )


def _traits_of(model: ComparedModel, base: ComparedModel, expected: "ComparedTokenizer") -> _Traits:
    """Returns a model's traits, or refuses it because its vocabulary is not the base's."""
    tokenizer = model.load_tokenizer()
    if (difference := expected.vocabulary_difference(tokenizer)) is not None:
        pair = f"{base.name!r} and {model.name!r}"
        raise LogprobeError(f"{pair} do not share a vocabulary: {difference}.")
    count = len(tokenizer.vocabulary)
    return _Traits(model.name, tokenizer.window, count, tokenizer.start_id, tokenizer.chat_template)


def _differences(
    other: _Traits, base: "ComparedTokenizer", cutter: WindowCutter, is_start_auto: bool
) -> Iterator[str]:
    """Yields a warning for each way in which a model's figures are not of the model on its own."""
    name, count = printable(other.name), len(base.vocabulary)
    if other.logit_count != count:
        yield (
            f"{name} has {other.logit_count} logits and the base has {count}. "
            f"The divergence is over the first {min(other.logit_count, count)}."
        )
    if cutter.has_texts and is_start_auto and other.start_id != base.start_id:
        yield f"{name} has another start token than the base. The base's is used for both."
    if cutter.has_conversations and other.chat_template != base.chat_template:
        yield f"{name} has another chat template than the base. The base's is used for both."
