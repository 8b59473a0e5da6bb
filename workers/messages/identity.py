"""What a model is: a digest of everything that can change its numbers.

A tokenizer's identity covers the config, the vocabulary and the templates. An engine's covers the
same files, the weights, the precision and the window, and names its cache's namespace.
`system_fingerprint` joins the two with the adapter, and a resumable run's marker holds that.

While an update replaces one model by another, old and new replicas stand behind one handle, and
ids from one's tokenizer would get plausible, wrong numbers from the other's engine. So each call
says which identity it means.
"""

import hashlib
import json

from logprobe_workers.messages.errors import RequestError

MODEL_CHANGED = "model_changed"


def digest_of(*facts: object) -> str:
    """The SHA-256 of values that JSON can hold."""
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def fingerprint(
    tokenizer: str, engine: str, adapter: str | None, updates: str | None = None
) -> str:
    """`system_fingerprint`, from the identities of a model's parts and of its updated weights."""
    engine = engine if updates is None else digest_of(engine, updates)
    return f"fp_{digest_of(tokenizer, engine, adapter)[:16]}"


def model_changed() -> RequestError:
    return RequestError("The model is being replaced; try again.", status=503, code=MODEL_CHANGED)
