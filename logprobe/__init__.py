"""A language model's exact probabilities, from this process (`load`) or a server (`connect`)."""

from serve_app import __version__
from serve_app.client.errors import InputError, LogprobeError
from serve_app.client.model import Model, connect, load
from serve_app.client.results import (
    Alternative,
    Answer,
    ChatScore,
    Choice,
    Results,
    Score,
    Token,
    Turn,
    Word,
)

__all__ = [
    "Alternative",
    "Answer",
    "ChatScore",
    "Choice",
    "InputError",
    "LogprobeError",
    "Model",
    "Results",
    "Score",
    "Token",
    "Turn",
    "Word",
    "__version__",
    "connect",
    "load",
]
