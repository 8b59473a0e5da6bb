"""The flags that a run passes on to an engine, and those that its results depend on."""

from argparse import Namespace
from typing import Any

# The options of `logprobe serve` that bear on scoring in one process.
ENGINE_FLAGS = (
    *("revision", "tokenizer", "chat_template", "trust_remote_code", "dtype", "device"),
    *("max_model_len", "cache_slots", "memory_fraction", "step_tokens", "threads", "without"),
)
# Those that affect the output. An unset one is null in the marker, as a stored marker may lack it.
RESULT_FLAGS = (
    *("delimiter", "field", "template", "result_field", "context", "tokens", "words"),
    *("messages_field", "choices_field", "label_field", "label_type"),
    *("sheet", "ids_field", "pair_fields", "top_k", "format", "encoding"),
    *("rows", "entropy", "variance", "rank", "min_k", "image_field", "group_by"),
    *("wordings", "choices_fields", "choice_prefix", "values", "calibrate", "system", "prefill"),
    *("length_normalization", "no_formula_guard"),
)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def engine_options(flags: Namespace) -> dict[str, Any]:
    """Returns the options of `logprobe.load`."""
    values = {name: getattr(flags, name) for name in ENGINE_FLAGS}
    given = {name: value for name, value in values.items() if value is not None}
    return {**given, **flags.model_options}
