"""What an engine replica answers: columns of numbers, never an object per logprob."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from logprobe_workers.messages.identity import digest_of
from logprobe_workers.messages.images import NO_VISION_TOWER

Column = NDArray[Any]
FinishReason = Literal["stop", "length", "abort"]


@dataclass(frozen=True)
class Scores:
    """Columns with one row per token. Which are present depends on the job's `Views`.

    always          ids, logprobs [n]; top_ids, top_logprobs [n, width], best first
    ranks           ranks [n], also present with a nucleus
    entropy         entropies [n]
    variance        variances [n]
    groups          group_logprobs [n, groups]
    hidden_states   hidden_states [n, hidden]
    routed_experts  routed_experts [n, layers, k]
    temperature     raw_logprobs [n], at temperature 1
    processed       raw_logprobs [n]
    sampling_mask   sampling_masks [n], each an array of rising ids
    allowed         allowed_logprobs [n] (generated tokens only)
    nucleus_p       nucleus_sizes, nucleus_masses [n]
    extra_ids       extra_logprobs [n, extra ids]; with extra_ranks, those too
    post_sampling   probs [n]; drawn_ids, drawn_probs [n, max(top_k, 1)]; extra_probs
                    (generated tokens only)
    live weights    weight_versions [n], each a `WeightVersion` (generated tokens only)
    """

    columns: dict[str, Column]

    def __len__(self) -> int:
        return len(self.columns["logprobs"])

    def __getitem__(self, name: str) -> Column:
        return self.columns[name]

    def __contains__(self, name: str) -> bool:
        return name in self.columns

    @property
    def raw_logprobs(self) -> Column:
        """The logprobs at temperature 1, whatever the temperature of the views."""
        return self["raw_logprobs" if "raw_logprobs" in self else "logprobs"]

    def rows(self, selection: slice | Column) -> "Scores":
        return Scores({name: column[selection] for name, column in self.columns.items()})

    @staticmethod
    def join(parts: Sequence["Scores"]) -> "Scores":
        parts = [part for part in parts if len(part)]
        if len(parts) <= 1:
            return parts[0] if parts else Scores.empty()
        return Scores(
            {name: np.concatenate([part[name] for part in parts]) for name in parts[0].columns}
        )

    @staticmethod
    def empty() -> "Scores":
        return Scores(
            {
                "ids": np.empty(0, np.int64),
                "logprobs": np.empty(0, np.float32),
                "top_ids": np.empty((0, 0), np.int64),
                "top_logprobs": np.empty((0, 0), np.float32),
            }
        )


@dataclass(frozen=True)
class Bounds:
    """Log-space bounds on a choice's probability summed over all tokenizations."""

    lower: float
    upper: float
    converged: bool
    nodes: int


@dataclass(frozen=True)
class Report:
    """Progress of one sequence since its last report."""

    index: int
    scored: Scores | None = None  # the given tokens (a prompt's from its start), whole and first
    generated: Scores | None = None
    finish_reason: FinishReason | None = None  # on the last report only
    computed: int = 0  # given tokens that ran through the backbone, on the last report only
    bounds: Bounds | None = None
    # With `scored`: `logprobs` and any `ranks` of the prompt's `IdLists`, end to end. Unless the
    # job is streamed, only a prompt's first sample has them.
    extra: Scores | None = None
    # [prompt tokens - 1, layers, k], in the first report, if generated tokens have theirs.
    routed_experts: Column | None = None


def merge_reports(reports: Iterable[Report]) -> list[Report]:
    """Returns one report per sequence, equal to all of its reports in order."""
    by_index: dict[int, list[Report]] = {}
    for report in reports:
        by_index.setdefault(report.index, []).append(report)
    merged = []
    for parts in by_index.values():
        if len(parts) == 1:
            merged.append(parts[0])
            continue
        generated = Scores.join([part.generated for part in parts if part.generated is not None])
        first = parts[0]
        whole = replace(parts[-1], scored=first.scored, extra=first.extra, generated=generated)
        merged.append(replace(whole, routed_experts=first.routed_experts))
    return merged


@dataclass(frozen=True)
class EngineInfo:
    """What only a loaded replica knows about its model."""

    dtype: str
    device: str
    runner: str
    runner_reason: str
    slots: int
    window: int  # shorter than the model's own where that does not fit
    contents: str  # a digest of the checkpoint's files
    quantization: str | None = None  # of the checkpoint
    varies_because: str | None = None  # why a token's bits may follow how it is computed
    device_kind: str = ""  # such as AVX2, or a GPU's name
    ranks: int = 1  # tensor-parallel ones
    hidden_size: int = 0  # of the output head's input
    routed_layers: int = 0  # this and the next are 0 unless routed experts can be reported
    experts_per_token: int = 0
    cannot_see_because: str | None = NO_VISION_TOWER  # None if it takes images

    @property
    def identity(self) -> str:
        return digest_of(self.contents, self.dtype, self.window)

    @property
    def same_bits_reason(self) -> str:
        """How far a token's numbers are the same to the last bit, or why they are not."""
        ranks = f"{self.ranks} tensor-parallel {'rank' if self.ranks == 1 else 'ranks'}"
        # PyTorch runs a tower's activations, and rounds otherwise where a thread's share ends.
        follows_threads = self.cannot_see_because is None and self.device == "cpu"
        return self.varies_because or (
            f"our kernels fix the order of every sum, for {self.device_kind} and {ranks}; "
            "another kind of device or number of ranks gives other last bits"
            + ", and after an image so does another number of threads"
            * follows_threads
        )


@dataclass
class EngineStats:
    """Running totals of one replica, and its present load."""

    steps: int = 0
    computed_tokens: int = 0  # through the backbone, prompt and generated alike
    head_rows: int = 0
    generated_tokens: int = 0
    encoded_images: int = 0  # through the vision tower
    pauses: int = 0
    requests: int = 0
    backlog_tokens: int = 0
    slots: int = 0
    free_slots: int = 0
    cached_slots: int = 0  # in the tree, pinned ones included
    pinned_slots: int = 0


@dataclass(frozen=True)
class ReplicaState:
    id: str
    node: str
    gpus: str
    pid: int
    stats: EngineStats
