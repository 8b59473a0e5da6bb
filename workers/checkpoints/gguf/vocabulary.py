"""The kinds of tokenizer that are served from a GGUF.

A file holds no rules for splitting a text, only their name. A name stands here only if a test shows
that it gives the original tokenizer's ids.
"""

from dataclasses import dataclass

from logprobe_workers.checkpoints.gguf.header import quoted
from logprobe_workers.checkpoints.gguf.metadata import Metadata

ADVICE = "; name the original model with --tokenizer"


@dataclass(frozen=True)
class PreTokenizer:
    pattern: str | None = None  # of a word; None for GPT-2's
    splits_digits: bool = False
    keeps_known_words: bool = False  # whether a word that is a token skips the merges
    composes: bool = False  # whether the text is first put in Unicode's form NFC
    adds_bos: bool = False  # unless the file says


def _pattern(word: str, digits: str, after_marks: str) -> str:
    marks = rf" ?[^\s\p{{L}}\p{{N}}]+[{after_marks}]*"
    return "|".join((word, digits, marks, r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"))


_CONTRACTION, _LEAD = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORD = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+"
_CASED_WORD = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_CASED_WORD_WITH_CONTRACTION = f"(?:{_CASED_WORD}){_CONTRACTION}?"

PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer(),
    "smollm": PreTokenizer(splits_digits=True),
    "llama-bpe": PreTokenizer(
        _pattern(_WORD, r"\p{N}{1,3}", r"\r\n"), keeps_known_words=True, adds_bos=True
    ),
    "qwen2": PreTokenizer(_pattern(_WORD, r"\p{N}", r"\r\n"), composes=True),
    "tekken": PreTokenizer(
        _pattern(_CASED_WORD, r"\p{N}", r"\r\n/"), keeps_known_words=True, adds_bos=True
    ),
    "gpt-4o": PreTokenizer(
        _pattern(_CASED_WORD_WITH_CONTRACTION, r"\p{N}{1,3}", r"\r\n/"), keeps_known_words=True
    ),
}


def find_pre_tokenizer(metadata: Metadata) -> PreTokenizer | None:
    """The rules of a byte-level tokenizer, or None for SentencePiece. Others are refused."""
    keys = metadata.section("tokenizer.ggml")
    if (model := keys.get("model", str, "none")) == "llama":
        return None
    if model != "gpt2":
        raise keys.refusal(
            f"its tokenizer is of the kind {quoted(model)}, which is not read{ADVICE}"
        )
    if (name := keys.get("pre", str, "default")) not in PRE_TOKENIZERS:
        known = ", ".join(PRE_TOKENIZERS)
        raise keys.refusal(f"its pre-tokenizer is {quoted(name)}, and not one of {known}{ADVICE}")
    return PRE_TOKENIZERS[name]
