"""Keeps two models apart while an update replaces one by the other.

Old and new replicas then stand behind one handle, and ids from one model's tokenizer would get
plausible, wrong numbers from the other's engine. So each call says which model it means:
its options, and what its files held.
"""

import hashlib

from workers.messages.errors import RequestError
from workers.messages.options import ModelOptions

MODEL_CHANGED = "model_changed"


def identity(options: ModelOptions, *contents: str) -> str:
    facts = (
        options.model,
        options.revision,
        options.dtype,
        options.max_model_len,
        options.chat_template,
        *contents,
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def model_changed() -> RequestError:
    return RequestError("The model is being replaced; try again.", status=503, code=MODEL_CHANGED)
