"""What the client must give, worked out with eager transformers alone."""

import re

import numpy as np
from scipy.special import logsumexp

from tests.support.oracle import distributions, hf_tokenizer, token_logprobs

CHAT = [
    {"role": "system", "content": "Answer:"},
    {"role": "user", "content": "Is the kettle on?"},
    {"role": "assistant", "content": "yes it is."},
    {"role": "user", "content": "Thé?"},
    {"role": "assistant", "content": "  au café 🦜"},
]


def ids_of(folder, text):
    return hf_tokenizer(folder)(text, add_special_tokens=False)["input_ids"]


def after(folder, context, text, opening=(1,)):
    """The logprobs of the text's tokens, where none spans the join."""
    whole = [*opening, *ids_of(folder, context + text)]
    return token_logprobs(folder, whole)[len(opening) + len(ids_of(folder, context)) - 1 :]


def reply_logprobs(folder, messages):
    def ids(turns, **options):
        return hf_tokenizer(folder).apply_chat_template(turns, **options)["input_ids"]

    prompt = ids(messages[:-1], add_generation_prompt=True)
    return token_logprobs(folder, ids(messages))[len(prompt) - 1 :]


def word_starts(folder):
    tokenizer = hf_tokenizer(folder)
    spaces = {f"<0x{byte:02X}>" for byte in range(128) if chr(byte).isspace()}
    names = tokenizer.get_vocab().items()
    return [tokenizer.eos_token_id, *(t for name, t in names if name[0] == "▁" or name in spaces)]


def words(folder, text):
    """(text, logprob, corrected logprob) of each word, from the chances of the text up to it."""
    found, plain, ended = list(re.finditer(r"\S+", text)), [], []
    for end in (0, *(word.end() for word in found)):
        ids = [1, *ids_of(folder, text[:end])]
        plain.append(token_logprobs(folder, ids).sum())
        ended.append(plain[-1] + logsumexp(distributions(folder, ids)[-1, word_starts(folder)]))
    return list(zip((word[0] for word in found), np.diff(plain), np.diff(ended), strict=True))
