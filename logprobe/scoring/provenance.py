"""Says which model a connection's results come from, and how it was asked."""

from logprobe.results.provenance import BY_TEMPLATE, Provenance
from logprobe.transport.connection import Connection


def provenance_of(
    connection: Connection,
    start_token: str | None = BY_TEMPLATE,
    window: int | None = None,
    stride: int | None = None,
) -> Provenance:
    model = connection.model
    facts = model.name, model.revision, connection.run_fingerprint, model.dtype
    return Provenance(*facts, start_token, window or model.window, stride)
