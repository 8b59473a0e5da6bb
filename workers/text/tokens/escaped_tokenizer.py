"""Tokenises escaped text: control tokens are only those that are still spelled in full.

Nearly all texts have nothing escaped, and go to the model's own tokenizer. The others go to a copy
in which the control tokens have secret names, so that nothing which a user writes becomes one.
"""

import json
import re
import secrets
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from logprobe_workers.text.tokens.escaping import Escaper


@dataclass(frozen=True)
class _Encoding:
    """Stands in for the library's `Encoding`, with offsets into the text before its renaming."""

    ids: list[int]
    renamed: Any  # the `Encoding` of the text with secret names
    ends: list[int]  # 0, and then where each secret name ends in that text
    growths: list[int]  # how much longer the text has become up to each of those ends

    @property
    def word_ids(self) -> list[int]:
        return list(self.renamed.word_ids)

    @property
    def offsets(self) -> Any:
        offsets = np.array(self.renamed.offsets, np.int64).reshape(-1, 2)
        return offsets - np.array(self.growths)[np.searchsorted(self.ends, offsets, "right") - 1]


class EscapedTokenizer:
    def __init__(self, tokenizer: Tokenizer, escaper: Escaper) -> None:
        self._tokenizer, self._escaper = tokenizer, escaper
        self._names = escaper.finder
        self._ids = set(map(tokenizer.token_to_id, escaper.names))
        secret = secrets.token_hex(16)
        self._secret_names = {name: f"<{secret}{at}>" for at, name in enumerate(escaper.names)}

    def encode(self, text: str) -> Any:
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: list[str]) -> list[Any]:
        unescaped = [text for text in texts if self._escaper.restore(text) == text]
        encoded = zip(unescaped, self._tokenizer.encode_batch(unescaped), strict=True)
        usual = {text: found for text, found in encoded if not self._has_unspelled(found, text)}
        return [usual[text] if text in usual else self._with_secret_names(text) for text in texts]

    def _has_unspelled(self, encoding: Any, text: str) -> bool:
        """Whether the normaliser made a control token of other characters, as full-width ones."""
        if self._tokenizer.normalizer is None:
            return False
        return sum(map(self._ids.__contains__, encoding.ids)) > len(self._names.findall(text))

    def _with_secret_names(self, text: str) -> _Encoding:
        ends, growths = [0], [0]

        def rename(found: re.Match[str]) -> str:
            name = self._secret_names[found[0]]
            growths.append(growths[-1] + len(name) - len(found[0]))
            ends.append(found.end() + growths[-1])
            return name

        renamed = self._escaper.restore(self._names.sub(rename, text))
        [encoding] = self._renamed.encode_batch([renamed])
        return _Encoding(encoding.ids, encoding, ends, growths)

    @cached_property
    def _renamed(self) -> Tokenizer:
        parts, names = json.loads(self._tokenizer.to_str()), self._secret_names
        for token in parts["added_tokens"]:
            if token["content"] in names:
                token.update(content=names[token["content"]], normalized=False, single_word=False)
        # The model's own vocabulary may hold them too, and would then make them from their letters.
        model = parts["model"]
        if isinstance(model["vocab"], dict):
            model["vocab"] = {names.get(name, name): at for name, at in model["vocab"].items()}
        else:
            model["vocab"] = [[names.get(name, name), score] for name, score in model["vocab"]]
        if "merges" in model:
            model["merges"] = [
                pair for pair in model["merges"] if names.keys().isdisjoint([*pair, "".join(pair)])
            ]
        if model.get("unk_token") in names:
            model["unk_token"] = names[model["unk_token"]]
        return Tokenizer.from_str(json.dumps(parts))
