"""A language model's exact probabilities, from this process (`load`) or a server (`connect`)."""

from logprobe.comparing.run import compare
from logprobe.errors import InputError, LogprobeError
from logprobe.model import Model, connect, load
from logprobe.results.answers import Answer, Choice, Wording
from logprobe.results.comparisons import Comparison, Divergence, Place
from logprobe.results.extractions import Extraction, Field
from logprobe.results.lists import Results
from logprobe.results.provenance import Provenance
from logprobe.results.relevances import Relevance
from logprobe.results.samples import Sample
from logprobe.results.scores import ChatScore, Score, Turn
from logprobe.results.tokens import Alternative, Token, Word
from serve_app import __version__

__all__ = [
    "Alternative",
    "Answer",
    "ChatScore",
    "Choice",
    "Comparison",
    "Divergence",
    "Extraction",
    "Field",
    "InputError",
    "LogprobeError",
    "Model",
    "Place",
    "Provenance",
    "Relevance",
    "Results",
    "Sample",
    "Score",
    "Token",
    "Turn",
    "Word",
    "Wording",
    "__version__",
    "compare",
    "connect",
    "load",
]
