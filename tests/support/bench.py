"""Drives an engine core step by step, with no thread, so that tests can count and interfere."""

from collections import defaultdict

import numpy as np

from logprobe_workers.engine.core import EngineCore
from logprobe_workers.engine.pools import Pools, table_rows
from logprobe_workers.engine.scheduling.choices import ChoicesTask
from logprobe_workers.engine.scheduling.tasks import GenerationTask
from logprobe_workers.engine.startup.hardware import cpu
from logprobe_workers.engine.startup.selection import build_runner
from logprobe_workers.messages.jobs import ChoicesJob, GenerationJob, Sampling, Views
from logprobe_workers.messages.namespace import Namespace
from logprobe_workers.messages.reports import merge_reports
from logprobe_workers.text.tokens.vocabulary import NO_VOCABULARY
from tests.support.oracle import assert_scores_match, distributions

GREEDY = Sampling(temperature=0)


def cpu_runner(model, window=256, native=True):
    """With `native=False` the model keeps its own layers, and their hooks."""
    return build_runner(model, window, cpu(native).in_precision(model.dtype))


def job(*prompts, max_tokens=0, top_k=None, sampling=GREEDY, **fields):
    """A generation job; with `top_k` it also scores its prompts."""
    if top_k is not None:
        fields = {"prompt_views": Views(top_k), "views": Views(top_k)} | fields
    ids = tuple(np.array(prompt, np.int64) for prompt in prompts)
    return GenerationJob(ids, (max_tokens,) * len(ids), sampling=sampling, **fields)


class Bench:
    def __init__(
        self, runner, slots=512, step_tokens=512, max_sequences=256, vocabulary=None, **pools
    ):
        window = runner.pools.window
        pools = {"states": 64 * bool(runner.costs.state)} | pools
        runner.allocate(Pools(slots, table_rows(max_sequences, window), window, **pools))
        self.core = EngineCore(runner, step_tokens, max_sequences)
        self.window = slots
        self.vocabulary = vocabulary or NO_VOCABULARY
        self.errors = {}
        self._reports = defaultdict(list)

    @property
    def stats(self):
        return self.core.stats()

    def add(self, job, matcher=None, adapter=0, namespace=None):
        digest = str(adapter) if adapter else None
        namespace = namespace or Namespace("", digest, job.salt, False, adapter)
        if isinstance(job, ChoicesJob):
            task = ChoicesTask(job, namespace, self.vocabulary, self.window)
        else:
            task = GenerationTask(job, namespace, self.vocabulary, matcher)
        self.core.add(task)
        return task

    def step(self, flush=True):
        for task, progress in self.core.step(flush).items():
            self._reports[task] += progress.reports
            if progress.error is not None:
                self.errors[task] = progress.error
        stats = self.stats
        assert stats.free_slots + stats.cached_slots == stats.slots

    def finish(self, most_steps=5_000):
        for _ in range(most_steps):
            if not self.core.has_work:
                assert self.stats.pinned_slots == 0
                return
            self.step()
        raise AssertionError("the engine makes no progress")

    def reports(self, task):
        return sorted(merge_reports(self._reports[task]), key=lambda report: report.index)

    def run(self, job):
        task = self.add(job)
        self.finish()
        if task in self.errors:
            raise self.errors[task]
        return self.reports(task)


def assert_reports_match(reports, job, model):
    """Every sample of the job is there, and every number in it is the oracle's."""
    assert [report.index for report in reports] == list(range(len(job.prompts) * job.samples))
    for report in reports:
        prompt = job.prompts[report.index // job.samples]
        rows = distributions(model, [*prompt, *report.generated["ids"]])
        if job.prompt_views is not None:
            assert report.scored["ids"].tolist() == prompt[1:].tolist()
            assert_scores_match(report.scored, rows[: len(prompt) - 1])
        assert_scores_match(report.generated, rows[len(prompt) - 1 : -1])


def distinct_prefixes(prompts):
    """The number of nodes in the prompts' trie."""
    root, count = {}, 0
    for prompt in prompts:
        node = root
        for token in prompt:
            count += token not in node
            node = node.setdefault(token, {})
    return count
