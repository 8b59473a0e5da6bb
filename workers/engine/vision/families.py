"""The model types whose images are served, and what the start-up comparison cannot learn of them
from one small image."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    # The tower, and then what else lies between pixels and features, as the base model names them.
    parts: tuple[str, ...]
    has_tiles: bool = False  # the inputs' second axis has tiles that do not see each other
    attends_both_ways: bool = False  # within an image, in the language model


_SMOL_VLM = Family(("vision_model", "connector"), has_tiles=True)
_QWEN_TYPES = "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"

FAMILIES = {
    "idefics3": _SMOL_VLM,
    "smolvlm": _SMOL_VLM,
    "gemma3": Family(("vision_tower", "multi_modal_projector"), attends_both_ways=True),
} | dict.fromkeys(_QWEN_TYPES, Family(("visual",)))
