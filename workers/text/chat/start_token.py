"""Chooses the token after which a text's first token is scored."""

from typing import Any

from logprobe_workers.text.chat.probes import Probes
from logprobe_workers.text.tokens.vocabulary import Vocabulary

# What stands between documents in pretraining, by its usual names.
_SEPARATORS = ("<|endoftext|>", "<|end_of_text|>", "<s>", "</s>", "<bos>", "<eos>")
# These mark turns even where the template that is served does not use them so.
_CHATML = ("<|im_start|>", "<|im_end|>")


def find_start_id(tokenizer: Any, vocabulary: Vocabulary, probes: Probes) -> int | None:
    """Returns the BOS, or else the EOS. Chat models often give those names to the tokens that
    mark a turn, after which plain text is unlikely. Unless the tokenizer itself puts such a token
    in front of every text, the document separator takes its place."""
    named = (tokenizer.bos_token_id, tokenizer.eos_token_id, *sorted(vocabulary.eos_ids))
    candidates = [token for token in named if token is not None]
    if not candidates:
        return None
    usual: int = candidates[0]
    added = tokenizer.backend_tokenizer.get_added_tokens_decoder()
    names = {token: entry.content for token, entry in added.items() if token < len(vocabulary)}

    def marks_a_turn(token: int) -> bool:
        name = names.get(token)
        is_written = name is not None and name in probes.between_turns
        return name in _CHATML or (is_written and name not in _SEPARATORS)

    if not marks_a_turn(usual) or tokenizer("a")["input_ids"][0] == usual:
        return usual
    ids = {name: token for token, name in names.items()}
    separators = [ids[name] for name in _SEPARATORS if name in ids]
    return next((token for token in separators + candidates if not marks_a_turn(token)), usual)
