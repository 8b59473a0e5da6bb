"""Loads a checkpoint's tokenizer and its vocabulary table."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from logprobe_workers.checkpoints.checkpoint import Checkpoint
from logprobe_workers.messages.errors import StartupError
from logprobe_workers.messages.options import ModelOptions
from logprobe_workers.text.tokens.vocabulary import Vocabulary

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def load_tokenizer(checkpoint: Checkpoint, options: ModelOptions) -> tuple[Any, Vocabulary]:
    if (gguf := checkpoint.gguf) is None:
        tokenizer = _from_folder(checkpoint, options)
        config = checkpoint.config.get_text_config()
        eos_ids = _configured_eos_ids(checkpoint.path, getattr(config, "eos_token_id", None))
    else:
        from logprobe_workers.text.tokens import gguf_tokenizer  # slow to import

        if options.tokenizer is None:
            tokenizer = gguf_tokenizer.build_tokenizer(gguf)
        else:
            tokenizer = _from_folder(checkpoint, options)
            gguf_tokenizer.check_same_tokens(gguf, tokenizer.backend_tokenizer, options.tokenizer)
        ends = gguf_tokenizer.end_ids(gguf, tokenizer.get_added_vocab())
        eos_ids = _configured_eos_ids(checkpoint.tokenizer_path, ends)
    eos_ids += _as_list(tokenizer.eos_token_id)
    return tokenizer, read_vocabulary(tokenizer.backend_tokenizer, checkpoint.vocab_size, eos_ids)


def _from_folder(checkpoint: Checkpoint, options: ModelOptions) -> Any:
    folder, name = checkpoint.tokenizer_path, options.tokenizer or options.model
    tokenizer = _load(AutoTokenizer, folder, name, options)
    if _loses_spaces(tokenizer) and (folder / "tokenizer.json").is_file():
        # A class such as LlamaTokenizer builds its own steps, whatever the file describes.
        tokenizer = _load(PreTrainedTokenizerFast, folder, name, options)
    if _loses_spaces(tokenizer):
        raise StartupError(f"The tokenizer of {name!r} loses the spaces of a text.")
    return tokenizer


def _load(kind: Any, folder: Path, name: str, options: ModelOptions) -> Any:
    # With mistral-common installed, a tekken.json would win, whose tokenizer gives no offsets.
    only = {"mistral_format": False} if kind is AutoTokenizer else {}
    try:
        tokenizer = kind.from_pretrained(
            folder, trust_remote_code=options.trust_remote_code, **only
        )
    except Exception as error:
        raise StartupError(f"Cannot load the tokenizer of {name!r}: {error}") from error
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is not None:
        backend.no_padding()
        backend.no_truncation()
    # Without tokenizer files transformers builds an empty tokenizer instead of failing.
    if backend is None or not backend.encode("a", add_special_tokens=False).ids:
        raise StartupError(f"{name!r} has no usable tokenizer.json or tokenizer.model.")
    return tokenizer


def _loses_spaces(tokenizer: Any) -> bool:
    backend = tokenizer.backend_tokenizer
    return " " not in backend.decode(backend.encode("a a", add_special_tokens=False).ids).strip()


def _configured_eos_ids(folder: Path, default: int | list[int] | None) -> list[int]:
    if (path := folder / "generation_config.json").is_file():
        return _as_list(json.loads(path.read_bytes()).get("eos_token_id"))
    return _as_list(default)


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


def read_vocabulary(backend: Any, size: int, eos_ids: Iterable[int]) -> Vocabulary:
    """Builds the table for a model with `size` logits from a `tokenizers.Tokenizer`."""
    description = json.loads(backend.to_str())
    decoders = {step["type"]: step for step in _steps(description["decoder"])}
    byte_level = "ByteLevel" in decoders
    if "WordPiece" in decoders or "BPEDecoder" in decoders or not decoders:
        raise StartupError(
            "The tokenizer is neither byte-level nor SentencePiece, so its tokens have no exact "
            "bytes."
        )
    marker = decoders.get("Metaspace", {}).get("replacement", "▁")
    byte_fallback = "ByteFallback" in decoders or description["model"].get("byte_fallback")
    alphabet = {character: byte for byte, character in bytes_to_unicode().items()}
    added = backend.get_added_tokens_decoder()

    def spell(token: int, name: str) -> bytes:
        if byte_level:
            is_text = token in added or not alphabet.keys() >= set(name)
            return name.encode() if is_text else bytes(map(alphabet.__getitem__, name))
        if byte_fallback and (match := _BYTE_TOKEN.fullmatch(name)):
            return bytes.fromhex(match[1])
        if token in added and added[token].special:
            return name.encode()
        return name.replace(marker, " ").encode()

    pieces = [b""] * size
    for name, token in backend.get_vocab(with_added_tokens=True).items():
        if token < size:
            pieces[token] = spell(token, name)
    probe = backend.encode("a", add_special_tokens=False).ids
    return Vocabulary(
        pieces=tuple(pieces),
        special_ids=frozenset(token for token, entry in added.items() if entry.special),
        eos_ids=frozenset(token for token in eos_ids if 0 <= token < size),
        adds_leading_space=b"".join(pieces[token] for token in probe if token < size) == b" a",
    )


def _steps(decoder: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if decoder is not None:
        yield decoder
        for inner in decoder.get("decoders", ()):
            yield from _steps(inner)
