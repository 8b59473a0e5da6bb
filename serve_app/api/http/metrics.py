"""The series of `GET /metrics`.

Each process counts for itself, and a scrape collects from all of them, so requests pay for no
call. Every series names its replica: a sum would fall, and read as a reset, whenever one left.
"""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from logprobe_workers.messages.reports import ReplicaState

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_ENGINE_TOTALS = {
    "steps": "Engine steps",
    "computed_tokens": "Prompt and generated tokens that ran through the model",
    "generated_tokens": "Tokens generated",
    "encoded_images": "Images that ran through the vision tower",
    "head_rows": "Positions projected onto the vocabulary",
    "pauses": "Sequences preempted for want of cache slots, or of room to run",
}
_ENGINE_LEVELS = {
    "requests": "Jobs in the engine",
    "backlog_tokens": "Tokens of unfinished prompts and choices",
    "slots": "Tokens that the cache can hold",
    "free_slots": "Slots that hold nothing",
    "cached_slots": "Slots that hold a token, pinned ones included",
    "pinned_slots": "Slots that a running sequence uses",
}


class Metrics:
    """One ingress replica's series. `collect_all` adds those of the other replicas."""

    def __init__(
        self,
        replica: str = "local",
        collect_all: Callable[[], Awaitable[Iterable[Metric]]] | None = None,
    ) -> None:
        self._replica = replica
        self._collect_all = collect_all
        self._registry = registry = CollectorRegistry()

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, "logprobe", registry=registry)

        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(name, text, labels, "logprobe", registry=registry)

        def seconds(name: str, text: str, *labels: str) -> Histogram:
            return Histogram(name, text, labels, "logprobe", registry=registry, buckets=_SECONDS)

        self._requests = counter("requests", "Finished requests", "route", "status")
        self._latency = seconds("request_seconds", "Time to the end of a 200 reply", "route")
        self.first_token = seconds("first_token_seconds", "Time to a stream's first token", "model")
        self.asked = counter("prompt_tokens", "Prompt and choice tokens asked for", "model")
        self.cached = counter("cached_tokens", "Of those, tokens that were not computed", "model")
        self.retries = counter("retries", "Calls repeated because a replica was lost", "model")
        self.backlog_requests = gauge("backlog_requests", "Admitted and unfinished POST requests")
        self.backlog_tokens = gauge("backlog_tokens", "Prompt tokens of unfinished jobs", "model")

    def count_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        if status == 200:
            self._latency.labels(route).observe(seconds)

    def own(self) -> list[Metric]:
        families = list(self._registry.collect())
        for family in families:
            family.samples = [
                sample._replace(labels={**sample.labels, "replica": self._replica})
                for sample in family.samples
                if not sample.name.endswith("_created")
            ]
        return families

    async def render(self) -> bytes:
        merged: dict[str, Metric] = {}
        for family in await self._collect_all() if self._collect_all else self.own():
            if (first := merged.setdefault(family.name, family)) is not family:
                first.samples += family.samples
        return generate_latest(_Collected(list(merged.values())))


@dataclass(frozen=True)
class _Collected:
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


def engine_series(models: Mapping[str, Sequence[ReplicaState]]) -> list[Metric]:
    labels = ["model", "replica"]
    count = GaugeMetricFamily("logprobe_replicas", "Engine replicas that answered", None, ["model"])
    places = GaugeMetricFamily(
        "logprobe_engine_info", "Where a replica runs", None, [*labels, "node", "gpus", "pid"]
    )
    families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}
    for name, text in _ENGINE_TOTALS.items():
        families[name] = CounterMetricFamily(f"logprobe_engine_{name}", text, None, labels)
    for name, text in _ENGINE_LEVELS.items():
        families[name] = GaugeMetricFamily(f"logprobe_engine_{name}", text, None, labels)
    for model, states in models.items():
        count.add_metric([model], len(states))
        for state in states:
            places.add_metric([model, state.id, state.node, state.gpus, str(state.pid)], 1)
            for name, family in families.items():
                family.add_metric([model, state.id], getattr(state.stats, name))
    return [count, places, *families.values()]
