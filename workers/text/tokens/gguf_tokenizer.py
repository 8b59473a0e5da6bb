"""Builds the tokenizer that a GGUF describes."""

import re
from typing import Any

import numpy as np
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerFast
from transformers.tokenization_utils_base import generate_merges

from logprobe_workers.checkpoints.gguf.header import Strings, quoted
from logprobe_workers.checkpoints.gguf.metadata import Metadata
from logprobe_workers.checkpoints.gguf.model import GgufModel
from logprobe_workers.checkpoints.gguf.vocabulary import ADVICE, PreTokenizer, find_pre_tokenizer

Tokens = list[tuple[str, int]]  # the name and the type of each id

_SPACE = "▁"
_ADDED = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # unless the file names others
# Phi-3's other added tokens swallow the white space after them, which a file does not record.
_PHI3_KEEPS_SPACE = ("<unk>", "<s>", "<|endoftext|>")
_LONGEST_PIECE = 1024  # finding a piece's merges takes the square of its length
# A file names one EOS, where the original lists several. llama.cpp too knows the rest by name.
_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<eos>"),
    *("<end_of_turn>", "<|end|>", "<|return|>", "<|call|>"),
)
_MARKER = re.compile(r"<[^\s<>]+>|\[/?[A-Z_]+\]")  # as in <|im_start|> and [INST]


def build_tokenizer(model: GgufModel) -> Any:
    keys, rules = model.metadata.section("tokenizer.ggml"), find_pre_tokenizer(model.metadata)
    tokens = _tokens(keys)
    if len(tokens) != (rows := model.settings["vocab_size"]):
        raise keys.refusal(f"it has {len(tokens)} tokens and {rows} embeddings")
    while tokens and tokens[-1][1] == TokenType.UNUSED:  # they only pad the embeddings
        tokens.pop()
    if rules is None:
        backend = _sentencepiece(keys, tokens, model.settings["model_type"] == "phi3")
    else:
        backend = _byte_level(keys, tokens, rules)
    named = _named_tokens(keys, backend, _SENTENCEPIECE_IDS if rules is None else {})
    _add_ends(keys, backend, named, rules is None or rules.adds_bos)
    keys.expect("remove_extra_whitespaces", False)
    keys.expect("normalizer.lowercase", False)
    keys.expect("normalizer.strip_accents", False)
    keys.ignore("model", "pre", "scores", "merges", "add_sep_token", "clean_spaces")
    keys.ignore(*(name for name in keys.names() if name.endswith("_token_id")))
    keys.refuse_unread(ADVICE)
    templates = _chat_templates(model.metadata.section("tokenizer"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=templates, **named)
    # The converter calls added tokens ordinary if tokenizer_config.json does not list them.
    markers = _template_markers(model) | set(_ENDS)
    for token, (name, kind) in enumerate(tokens):
        is_suspect = kind == TokenType.NORMAL and name in markers
        if is_suspect and token not in tokenizer.encode(name, add_special_tokens=False):
            raise keys.refusal(
                f"its token {quoted(name)} is not marked as special, so it would be split{ADVICE}"
            )
    return tokenizer


def check_same_tokens(model: GgufModel, backend: Tokenizer, name: str) -> None:
    """Refuses a tokenizer from elsewhere whose ids stand for other tokens than the file's."""
    keys = model.metadata.section("tokenizer.ggml")
    if "tokens" not in keys.names():
        return
    added = backend.get_added_tokens_decoder()  # the converter respells some of these
    # Publishers rename spare special tokens, so only those in use must agree.
    markers = _template_markers(model)
    ends = {keys.find(f"{role}_token_id", int) for role in ("bos", "eos")}
    for token, (own, kind) in enumerate(_tokens(keys)):
        other = backend.id_to_token(token)
        is_ordinary = kind == TokenType.NORMAL and token not in added
        if other != own and (is_ordinary or own in markers or token in ends):
            raise keys.refusal(
                f"its token {token} is {quoted(own)}, and that of {name!r} is {quoted(other)}"
            )


def end_ids(model: GgufModel, added: dict[str, int]) -> list[int]:
    """The ids that end a generation. `added` has the tokenizer's added tokens."""
    keys = model.metadata.section("tokenizer.ggml")
    named = [keys.find(f"{role}_token_id", int) for role in ("eos", "eot", "eom")]
    # In gpt-oss, <|end|> only closes one message of a turn.
    names = [name for name in _ENDS if name != "<|end|>" or "<|return|>" not in added]
    return [token for token in (*named, *map(added.get, names)) if token is not None]


def _template_markers(model: GgufModel) -> set[str]:
    """What the file's chat template spells like a special token."""
    return set(_MARKER.findall(model.metadata.get("tokenizer.chat_template", str, "")))


def _tokens(keys: Metadata) -> Tokens:
    names = keys.get("tokens", Strings).decode()
    types = keys.get("token_type", np.ndarray, np.full(len(names), TokenType.NORMAL))
    if len(types) != len(names):
        raise keys.refusal(f"it has {len(names)} tokens and {len(types)} token types")
    return list(zip(names, types.tolist(), strict=True))


def _byte_level(keys: Metadata, tokens: Tokens, rules: PreTokenizer) -> Tokenizer:
    ids = _ids(keys, tokens)
    merges = [merge.partition(" ")[::2] for merge in keys.get("merges", Strings).decode()]
    for left, right in merges:
        if left not in ids or right not in ids or left + right not in ids:
            raise keys.refusal(f"its merge {quoted(f'{left} {right}')} has an unknown token")
    backend = Tokenizer(BPE(ids, merges, ignore_merges=rules.keeps_known_words))
    if keys.get("normalizer.nfc", bool, rules.composes):
        backend.normalizer = normalizers.NFC()
    keys.expect("add_space_prefix", False)
    steps: list[Any] = [pre_tokenizers.Digits(individual_digits=True)] * rules.splits_digits
    if rules.pattern is not None:
        steps.append(pre_tokenizers.Split(Regex(rules.pattern), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=rules.pattern is None))
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.decoder = decoders.ByteLevel()
    backend.add_tokens([_added(name, kind) for name, kind in tokens if kind in _ADDED])
    return backend


def _sentencepiece(keys: Metadata, tokens: Tokens, is_phi3: bool) -> Tokenizer:
    has_prefix = keys.get("add_space_prefix", bool, True)
    scheme = keys.get("metaspace.prepend_scheme", str, "first")
    if scheme not in ("first", "always", "never"):
        raise keys.unserved("metaspace.prepend_scheme")
    has_prefix &= scheme != "never"
    if not has_prefix:  # the converter spells Gemma's runs of space markers with spaces
        tokens = [(name.replace(" ", _SPACE), kind) for name, kind in tokens]
    backend = Tokenizer(BPE(_ids(keys, tokens), _merges(keys, tokens), byte_fallback=True))
    marking = normalizers.Replace(" ", _SPACE)
    if not has_prefix:
        backend.normalizer = marking
    elif is_phi3:  # a space before every stretch of text, even one that starts with a space
        backend.normalizer = normalizers.Sequence([normalizers.Prepend(_SPACE), marking])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, scheme, split=False)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * has_prefix)
    backend.add_tokens(
        [
            _added(
                name,
                kind,
                normalized=not has_prefix and _SPACE in name,
                rstrip=is_phi3 and name not in _PHI3_KEEPS_SPACE,
            )
            for name, kind in tokens
            if kind in _ADDED
        ]
    )
    return backend


def _merges(keys: Metadata, tokens: Tokens) -> list[tuple[str, str]]:
    """The merges that SentencePiece's scores stand for: the best token is made first."""
    scores = keys.get("scores", np.ndarray).tolist()
    if len(scores) < len(tokens):
        raise keys.refusal(f"it has {len(tokens)} tokens and {len(scores)} scores")
    pairs = zip(tokens, scores, strict=False)
    pieces = {name: score for (name, kind), score in pairs if kind == TokenType.NORMAL}
    if len(set(pieces.values())) < 2:  # the converter's placeholder, without a tokenizer.model
        raise keys.refusal(f"its tokens all have one score, so their merges are unknown{ADVICE}")
    if (longest := max(map(len, pieces))) > _LONGEST_PIECE:
        raise keys.refusal(f"it has a token of {longest:,} characters")
    if sum(kind == TokenType.BYTE for _, kind in tokens) != 256:
        raise keys.refusal(f"its tokenizer lacks a token for some bytes{ADVICE}")
    ids = {name: token for token, name in enumerate(pieces)}
    return list(generate_merges(ids, pieces))


def _ids(keys: Metadata, tokens: Tokens) -> dict[str, int]:
    ids = {name: token for token, (name, _) in enumerate(tokens)}
    for token, (name, _) in enumerate(tokens):
        if ids[name] != token:
            raise keys.refusal(
                f"its tokens {token} and {ids[name]} are both {quoted(name)}{ADVICE}"
            )
    return ids


def _added(name: str, kind: int, normalized: bool = False, rstrip: bool = False) -> AddedToken:
    special = kind != TokenType.USER_DEFINED
    return AddedToken(name, special=special, normalized=normalized, rstrip=rstrip)


def _named_tokens(keys: Metadata, backend: Tokenizer, defaults: dict[str, int]) -> dict[str, str]:
    named = {}
    for role, word in _ROLES.items():
        token = keys.find(f"{word}_token_id", int)
        token = defaults.get(word) if token is None else token
        if token is not None and 0 <= token < backend.get_vocab_size():
            named[role] = str(backend.id_to_token(token))
    return named


def _add_ends(keys: Metadata, backend: Tokenizer, named: dict[str, str], adds_bos: bool) -> None:
    """Has the tokenizer put its BOS before a text, and its EOS after, where the file says so."""
    wanted = {
        "bos_token": keys.get("add_bos_token", bool, adds_bos),
        "eos_token": keys.get("add_eos_token", bool, False),
    }
    roles = [role for role, is_wanted in wanted.items() if is_wanted]
    if missing := [role for role in roles if role not in named]:
        raise keys.refusal(f"it adds a {missing[0]} that it does not have")
    ends = [
        {"id": role, "ids": [backend.token_to_id(named[role])], "tokens": [named[role]]}
        for role in roles
    ]
    pieces = [piece for piece in ("bos_token", "$A", "eos_token") if wanted.get(piece, True)]
    backend.post_processor = TemplateProcessing(pieces, special_tokens=ends)


def _chat_templates(keys: Metadata) -> str | dict[str, str] | None:
    default = keys.find("chat_template", str)
    if (for_tools := keys.find("chat_template.tool_use", str)) is None or default is None:
        return default
    return {"default": default, "tool_use": for_tools}
