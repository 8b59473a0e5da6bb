"""Checks that overlapped steps generate what serial ones do, which were compared with the model."""

from dataclasses import replace

import numpy as np

from logprobe_workers.engine.core import EngineCore
from logprobe_workers.engine.runners.runner import ModelRunner, UnsupportedModelError
from logprobe_workers.engine.scheduling.tasks import GenerationTask
from logprobe_workers.messages.jobs import GenerationJob, Sampling
from logprobe_workers.messages.namespace import Namespace
from logprobe_workers.messages.reports import Report, Scores
from logprobe_workers.text.tokens.vocabulary import NO_VOCABULARY

_TOKENS = 6


def check_overlap(runner: ModelRunner) -> None:
    prompts = tuple(np.array([token % runner.vocab_size]) for token in (100, 201, 302))
    budgets = (min(_TOKENS, runner.table.window - 1),) * len(prompts)
    job = GenerationJob(prompts, budgets, sampling=Sampling(seed=0))
    backend, results = runner.backend, []
    try:
        for overlaps in (False, True):
            runner.backend = replace(backend, overlaps=overlaps)
            reports = run_to_the_end(EngineCore(runner, backend.step_tokens, len(prompts)), job)
            results.append(Scores.join([r.generated for r in reports if r.generated]))
    finally:
        runner.backend = backend
    serial, overlapped = (result["logprobs"] for result in results)
    # Another token, or the wrong one fed, moves a logprob by far more.
    if not np.allclose(overlapped, serial, rtol=0, atol=1e-2):
        raise UnsupportedModelError("it generates other numbers than one step at a time")


def run_to_the_end(core: EngineCore, job: GenerationJob) -> list[Report]:
    """Runs a job that needs neither text nor a grammar, and returns its reports in order."""
    core.add(GenerationTask(job, Namespace(salt=job.salt), NO_VOCABULARY, None))
    reports = []
    while core.has_work:
        for progress in core.step(flush=False).values():
            if progress.error is not None:
                raise progress.error
            reports += progress.reports
    return sorted(reports, key=lambda report: report.index)
