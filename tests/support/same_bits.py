"""Computes the same tokens in many ways, and demands the very same numbers from all of them."""

from collections import Counter
from dataclasses import replace

import numpy as np
import torch

from logprobe_workers.messages.jobs import ChoicesJob, Question, Sampling, Views
from tests.support.adapters import save_two, stored_adapter
from tests.support.bench import Bench, job
from tests.support.drawing import NeverTwice
from tests.support.families import PACKED, RECURRENT
from tests.support.models import tiny_model

# No size is a multiple of a vector's, so every row ends in a part of one.
_EVERY_FAMILY = {"hidden_size": 168, "intermediate_size": 204, "num_attention_heads": 6}
_EVERY_FAMILY |= {"vocab_size": 515, "initializer_range": 0.08}
_WHERE_SET = {"head_dim": 28, "sliding_window": 37, "ffn_dim": 204, "init_std": 0.08}
_WHERE_SET |= {"moe_intermediate_size": 44, "num_experts": 5, "num_experts_per_tok": 3}
_WHERE_SET |= {"kv_lora_rank": 36, "qk_nope_head_dim": 20, "v_head_dim": 28}
_WHERE_SET |= {"linear_key_head_dim": 20, "linear_value_head_dim": 36, "state_size": 5}
_WHERE_SET |= {"mamba_n_heads": 12, "mamba_d_head": 28, "mamba_d_state": 5}
_VIEWS = (
    Views(top_k=3),
    Views(top_k=0),
    Views(top_k=40, ranks=True, entropy=True, variance=True),
    Views(top_k=1, entropy=True, nucleus_p=0.9, groups=(np.int32([3, 70, 514]).tobytes(),)),
    Views(top_k=2, temperature=0.7, entropy=True, extra_ids=(5, 300)),
)


def awkward_model(name, **changes):
    """A family's tiny model, with gains and biases that matter, and weights that fit bfloat16."""
    kind, settings = (PACKED | RECURRENT)[name]
    sizes = _EVERY_FAMILY | {key: _WHERE_SET[key] for key in settings.keys() & _WHERE_SET.keys()}
    if "kv_lora_rank" in settings:
        sizes["num_key_value_heads"] = 6
    model, generator = (
        tiny_model(kind, **settings | sizes | changes),
        torch.Generator().manual_seed(0),
    )
    for parameter in model.parameters():
        noise = 0.1 * torch.randn(parameter.shape, generator=generator) * (parameter.ndim == 1)
        parameter.data = (parameter + noise).bfloat16().float()
    return model


def load_adapters(runner, model, folder):
    """Loads two adapters of other ranks and layers. Returns the numbers that jobs may name."""
    save_two(model, folder, ranks=(5, 35))
    for number in (1, 2):
        runner.adapters.load(number, stored_adapter(folder / str(number)))
    return 0, 1, 2


class Ledger:
    """Every number seen so far, by all that it may depend on."""

    def __init__(self):
        self.compared = Counter()  # by the way that came second
        self._seen = {}

    def enter(self, way, key, value):
        if key not in self._seen:
            self._seen[key] = way, value
            return
        first_way, first = self._seen[key]
        assert value == first, f"{key[0]}: {value} {way}, but {first} {first_way}"
        self.compared[way] += 1

    def enter_scores(self, way, temperature, context, scores):
        """`context` comes before the scored tokens."""
        columns = {name: column.tolist() for name, column in scores.columns.items()}
        context = tuple(map(int, context))
        for place, token in enumerate(columns.get("ids", ())):
            row = {name: column[place] for name, column in columns.items()}
            where = temperature, hash(context)
            logprobs = zip(row.pop("top_ids", ()), row.pop("top_logprobs", ()), strict=True)
            for each, logprob in [(row.pop("ids"), row.pop("logprobs")), *logprobs]:
                self.enter(way, ("logprob", where, each), logprob)
            for name, value in row.items():
                self.enter(way, (name, where, token), value)
            context += (token,)


class Trial:
    """A trunk of `length` tokens, prompts that branch from it, and what a seed draws after them."""

    def __init__(self, runner, seed, length=150, adapters=(0,), threads=(1, 2)):
        self.ledger, self._runner, self._threads = Ledger(), runner, threads
        self._random = random = np.random.default_rng(seed)
        self._adapters, self._adapter = adapters, adapters[-1]
        self._trunk = self._tokens(length)
        cuts = random.integers(1, length, 2)
        self._branches = [self._trunk[:cut] + self._tokens(length // 12 + 2) for cut in cuts]
        self._prompts = [self._trunk, *self._branches, self._tokens(3)]
        sampling = Sampling(seed=seed, temperature=0.9, top_p=0.95, frequency_penalty=0.2)
        self._sampled = job(
            *self._prompts, max_tokens=length // 15 + 3, top_k=3, samples=2, sampling=sampling
        )
        self._replies = set()

    def run(self, ways=None):
        """Each way gets a new engine, of a drawn step size and number of threads."""
        before = torch.get_num_threads()
        try:
            for number, way in enumerate(("alone", *(ways or WAYS))):
                torch.set_num_threads(self._threads[number % len(self._threads)])
                getattr(self, f"_{way.replace(' ', '_')}")(way)
                assert not number or self.ledger.compared[way] > 0, way
        finally:
            torch.set_num_threads(before)

    def _alone(self, way):
        for prompt in self._prompts:
            alone = replace(self._sampled, prompts=(np.array(prompt),))
            self._play(way, self._bench(512), replace(alone, max_tokens=alone.max_tokens[:1]))

    def _batched(self, way):
        self._play(way, self._bench(), self._sampled)

    def _small_steps(self, way):
        self._play(way, self._bench(int(self._random.integers(1, 4))), job(self._trunk, top_k=3))

    def _shorter(self, way):
        cuts = self._random.integers(2, len(self._trunk), 2)
        for cut in (2, *cuts):
            self._play(way, self._bench(), job(self._trunk[:cut], max_tokens=1, top_k=1))

    def _cached(self, way):
        self._play(way, bench := self._bench(), job(self._trunk, max_tokens=1))
        computed = bench.stats.computed_tokens
        for top_k in (1, 25):
            self._play(way, bench, job(self._trunk, top_k=top_k))
        assert bench.stats.computed_tokens == computed

    def _branched(self, way):
        self._play(way, bench := self._bench(), job(self._trunk, top_k=0))
        for branch in self._branches:
            self._play(way, bench, job(branch, top_k=3))
        choices = tuple(np.array(self._trunk[-4:end]) for end in (-3, -1, None))
        self._play(way, bench, ChoicesJob((Question(np.array(self._trunk[:-4]), choices),)))

    def _preempted(self, way):
        slots = max(map(len, self._prompts)) + self._sampled.max_tokens[0] + 2
        self._play(way, bench := self._bench(slots=slots), self._sampled)
        assert bench.stats.pauses

    def _under_load(self, way):
        bench = self._bench()
        for adapter in [*self._adapters] * 2:
            prompt = self._trunk[: self._random.integers(len(self._trunk))] + self._tokens(5)
            bench.add(job(prompt, max_tokens=6, top_k=7), NeverTwice(8), adapter)
            bench.step()
        self._play(way, bench, self._sampled)

    def _other_views(self, way):
        for prompts in ([self._prompts[-1]], self._prompts[:0:-1]):
            views = (job(*prompts, max_tokens=2, prompt_views=x, views=x) for x in _VIEWS)
            self._play(way, self._bench(), *views)

    def _with_a_grammar(self, way):
        for prompts in (self._prompts[-1:], self._prompts[:0:-1]):
            asked = replace(self._sampled, prompts=tuple(map(np.array, prompts)))
            asked = replace(asked, max_tokens=(4,) * len(prompts))
            self._play(way, self._bench(), asked, has_grammar=True)

    def _echoed(self, way):
        self._play(way, self._bench(), job(*sorted(self._replies), top_k=3))

    def _bench(self, step_tokens=None, slots=1024):
        step_tokens = step_tokens or int(self._random.choice([13, 50, 97, 512]))
        sliding = min(slots, 300) if self._runner.traits.sliding_window else 0
        return Bench(self._runner, slots, step_tokens, sliding_slots=sliding * (sliding < slots))

    def _play(self, way, bench, *jobs, has_grammar=False):
        tasks = [bench.add(x, NeverTwice(8) if has_grammar else None, self._adapter) for x in jobs]
        bench.finish()
        assert not bench.errors
        for task, asked in zip(tasks, jobs, strict=True):
            for report in bench.reports(task):
                if isinstance(asked, ChoicesJob):
                    self.ledger.enter_scores(way, 1, asked.questions[0].context, report.scored)
                else:
                    self._enter(way, asked, report, has_grammar)

    def _enter(self, way, asked, report, has_grammar):
        number, sample = divmod(report.index, asked.samples)
        prompt = tuple(asked.prompts[number].tolist())
        temperature = (asked.views or Views()).temperature
        if report.scored is not None:
            self.ledger.enter_scores(way, temperature, prompt[:1], report.scored)
        if report.generated is not None and asked.views is not None and len(report.generated):
            self.ledger.enter_scores(way, temperature, prompt, report.generated)
            ids = tuple(report.generated["ids"].tolist())
            key = "text", prompt, asked.sampling, sample, asked.max_tokens[number], has_grammar
            self.ledger.enter(way, key, ids)
            self._replies.add(prompt + ids)

    def _tokens(self, count):
        return self._random.integers(3, 515, count).tolist()


WAYS = (
    *("batched", "small steps", "shorter", "cached", "branched", "preempted", "under load"),
    *("other views", "with a grammar", "echoed"),
)
