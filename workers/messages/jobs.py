"""What the ingress asks of an engine replica. Every route and dialect becomes one of two jobs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from logprobe_workers.messages.adapters import Adapter
from logprobe_workers.messages.images import Images
from logprobe_workers.messages.replies import ReplyStructure, Splitting
from logprobe_workers.messages.weights import JobWeights

Ids = NDArray[np.int64]


@dataclass(frozen=True)
class Views:
    """What to report at each position, beyond the token's own logprob."""

    top_k: int = 0
    ranks: bool = False
    entropy: bool = False
    post_sampling: bool = False
    nucleus_p: float | None = None
    nucleus_limit: int = 0
    extra_ids: tuple[int, ...] = ()  # report these ids too, at every position
    has_id_lists: bool = False  # set by the engine, for a prompt with extra ids by position
    extra_ranks: bool = False  # whether extra ids of both kinds get their ranks
    temperature: float = 1.0  # all raw values are of softmax(logits / temperature)
    variance: bool = False
    groups: tuple[bytes, ...] = ()  # distinct ids as int32, since bytes remember their hash
    hidden_states: bool = False  # the final ones, from which each token was predicted
    hidden_width: int = 0  # of those, where a reply holds them
    routed_experts: bool = False  # those that the token before each one went through
    # For generated tokens:
    processed: bool = False  # values are after the sampler's edits and cuts, at `temperature`
    sampling_mask: bool = False  # the ids that each token could have been
    allowed: bool = False  # its logprob after the sampler's edits, before temperature and cuts

    @property
    def needs_sampler(self) -> bool:
        """Whether they show the distribution that a token was drawn from."""
        return self.post_sampling or self.processed or self.sampling_mask or self.allowed

    @property
    def width(self) -> int:
        """How many of the best tokens a position carries: the nucleus list is cut from them."""
        return max(self.top_k, self.nucleus_limit)

    @property
    def values_per_token(self) -> int:
        drawn = max(self.top_k, 1) if self.post_sampling else 0
        extra = len(self.extra_ids) + len(self.groups) + self.hidden_width
        return 1 + self.top_k + self.nucleus_limit + extra + drawn + self.allowed


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    temperature_last: bool = False  # truncate at temperature 1, then apply the temperature
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    allowed_ids: tuple[int, ...] | None = None
    seed: int | None = None

    @property
    def truncates(self) -> bool:
        """Whether only the best tokens can be drawn. Greedy is a top-k of 1."""
        return self.temperature == 0 or self.top_k > 0 or self.top_p < 1 or self.min_p > 0

    # These lists can be as long as the vocabulary, and every row of every step needs them.
    @cached_property
    def bias_arrays(self) -> tuple[Ids, NDArray[np.float32]]:
        ids, biases = zip(*self.logit_bias, strict=True) if self.logit_bias else ((), ())
        return np.array(ids, np.int64), np.array(biases, np.float32)

    @cached_property
    def allowed_bits(self) -> NDArray[np.uint8]:
        """A bit for each token up to the last that is allowed; empty if all are."""
        if self.allowed_ids is None:
            return np.empty(0, np.uint8)
        counts = np.bincount(np.array(self.allowed_ids, np.int64), minlength=1)
        return np.packbits(counts > 0, bitorder="little")


@dataclass(frozen=True)
class StopRules:
    """When a generation ends, and what of its end shows in the text."""

    strings: tuple[str, ...] = ()
    token_ids: frozenset[int] = frozenset()  # end-of-text ids included
    min_tokens: int = 0
    include_in_output: bool = False
    skip_special_tokens: bool = True
    # Those of `strings` that spell a token which the text hides, each with the part that shows.
    partly_hidden: tuple[tuple[str, str], ...] = ()
    drops_first_space: bool = False  # it belongs to the chat template
    splitting: Splitting | None = None  # only if the first call ends the reply

    @cached_property
    def sorted_bytes(self) -> list[bytes]:
        """The stop strings as sorted bytes. Text that begins one of them must be held back."""
        shown = (part.encode() + b"\xff" for _, part in self.partly_hidden if part)
        return sorted([*(string.encode() for string in self.strings), *shown])

    @cached_property
    def token_array(self) -> Ids:
        return np.array(list(self.token_ids), np.int64)


@dataclass(frozen=True)
class Grammar:
    kind: str  # "json" (a schema), "regex", or "choice" (a JSON list of strings)
    source: str
    param: str  # the request field to blame if it does not compile
    after_space: bool = False  # a first space belongs to the chat template, not to the text
    structure: ReplyStructure | None = None  # with one, `source` is for the content, or empty
    is_for_content: bool = False  # it leaves a reply's reasoning and calls free
    is_strict: bool = True  # whether a keyword that no grammar enforces is refused, or passed over


@dataclass(frozen=True)
class IdLists:
    """Extra ids that differ by position: a list for each token of a prompt, from `start` on."""

    counts: Ids  # [lists]
    ids: Ids  # end to end
    start: int | None = None  # a job's lists have one

    @cached_property
    def offsets(self) -> Ids:
        return np.concatenate([[0], self.counts.cumsum()])

    @property
    def longest(self) -> int:
        return int(self.counts.max(initial=0))

    def table(self, positions: Ids) -> Ids:
        """Returns [positions, the longest of their lists], where -1 pads."""
        lists = positions[:, None] - (self.start or 0)
        starts, ends = self.offsets[lists.clip(0)], self.offsets[(lists + 1).clip(0)]
        places = starts + np.arange((ends - starts).max(initial=1))
        table, inside = np.full(places.shape, -1), places < ends
        table[inside] = self.ids[places[inside]]
        return table


@dataclass(frozen=True)
class GenerationJob:
    """Score and continue prompts. Report `index` is prompt index * `samples` + sample index."""

    prompts: tuple[Ids, ...]
    max_tokens: tuple[int, ...]  # per prompt, already cut to the window
    samples: int = 1
    prompt_views: Views | None = None  # None leaves the prompt unscored
    views: Views = Views()
    sampling: Sampling = Sampling()
    stops: StopRules = StopRules()
    grammar: Grammar | None = None
    stream: bool = False
    salt: str = ""
    starts: tuple[int, ...] = ()  # per prompt, the first position to score; by default 1
    extra_ids: tuple[IdLists | None, ...] = ()  # per prompt, besides those of `prompt_views`
    adapter: Adapter | None = None
    weights: JobWeights | None = None  # if the model takes updates
    seeds: tuple[int | None, ...] = ()  # per prompt, in place of the one in `sampling`
    mask_limit: int | None = None  # on the ids in all sampling masks, which only the run can count
    images: tuple[Images, ...] = ()  # per prompt, if any has one

    def seed_of(self, prompt: int) -> int | None:
        own = self.seeds[prompt] if self.seeds else None
        return self.sampling.seed if own is None else own

    def extra_ids_of(self, prompt: int) -> IdLists | None:
        return self.extra_ids[prompt] if self.extra_ids else None

    def images_of(self, prompt: int) -> Images:
        return self.images[prompt] if self.images else ()


@dataclass(frozen=True)
class Question:
    context: Ids
    choices: tuple[Ids, ...]
    ends_with_eos: bool = False  # each choice's last id is an end token, not part of its spelling
    images: Images = ()  # all lie within the context

    @property
    def tokens(self) -> int:
        return len(self.context) + sum(map(len, self.choices))


@dataclass(frozen=True)
class Search:
    """Budget for summing a choice over all of its tokenizations."""

    tolerance: float
    max_nodes: int


@dataclass(frozen=True)
class ChoicesJob:
    """Score continuations. Report `index` counts choices through all questions, in order."""

    questions: tuple[Question, ...]
    views: Views = Views(top_k=1)
    search: Search | None = None
    salt: str = ""
    adapter: Adapter | None = None
    weights: JobWeights | None = None


Job = GenerationJob | ChoicesJob


def images_by_prompt(job: Job) -> Sequence[Images]:
    """The images of each prompt or question. A job without any may give no rows."""
    return [q.images for q in job.questions] if isinstance(job, ChoicesJob) else job.images


def shared_length(left: Ids, right: Ids) -> int:
    """Returns the length of the prefix that two sequences have in common."""
    differs = left[: len(right)] != right[: len(left)]
    return int(differs.argmax()) if differs.any() else len(differs)
