"""Checks that keep a server from starting open to the network."""

import os
import secrets

from logprobe_workers.messages.errors import StartupError
from serve_app.cluster import private_ray
from serve_app.settings import KEY_VARIABLE, Settings


def needs_key(settings: Settings, on_loopback: bool) -> bool:
    return not (on_loopback or settings.key or settings.allow_keyless)


def make_key() -> str:
    """Makes a key for this run. Replicas inherit it with the environment, as they do Ray's token,
    so it is in nothing that Ray stores or logs."""
    key = os.environ[KEY_VARIABLE] = secrets.token_hex(24)
    return key


def require_key(settings: Settings, on_loopback: bool) -> None:
    if needs_key(settings, on_loopback):
        raise StartupError(
            f"The server would listen beyond loopback with no API key. Set {KEY_VARIABLE} on "
            "every node, or `http_options.host: 127.0.0.1`, or, to let in whoever can reach it, "
            "`allow_keyless: true` under `args`."
        )


def require_ray_token() -> None:
    """Raises without token authentication: replicas unpickle what reaches their gRPC ports."""
    if not private_ray.has_token_authentication():
        raise StartupError(
            "This Ray has no token authentication, so whoever can reach a replica's port could "
            "run code on it. Start Ray again with RAY_AUTH_MODE=token and one secret "
            "RAY_AUTH_TOKEN on every node, or use `logprobe serve`."
        )
