"""A language model's exact probabilities, from this process (`load`) or a server (`connect`)."""

from logprobe.comparing.run import compare
from logprobe.errors import InputError, LogprobeError
from logprobe.model import Model, connect, load
from logprobe.results.comparisons import Comparison, Divergence, Place
from logprobe.results.lists import Results
from logprobe.results.samples import Sample
from logprobe.results.scores import Answer, ChatScore, Choice, Score, Turn
from logprobe.results.tokens import Alternative, Token, Word
from serve_app import __version__

__all__ = [
    "Alternative",
    "Answer",
    "ChatScore",
    "Choice",
    "Comparison",
    "Divergence",
    "InputError",
    "LogprobeError",
    "Model",
    "Place",
    "Results",
    "Sample",
    "Score",
    "Token",
    "Turn",
    "Word",
    "__version__",
    "compare",
    "connect",
    "load",
]
