"""Train with TRL's GRPO on a CPU, with logprobe as the sampler, and check and time the rollouts.

    python -m loadtest.grpo [--model MODEL] [--temperature 0.7 --top-p 0.8]

The reward is the share of a completion that is digits. At every step each token's logprob is
compared with the one that the float32 trainer computes for its loss, and the exit status is 1 if
any differ by more than 2e-4. The rollouts' time, with the update of the weights, stands beside that
of the trainer's own `generate` for the same prompts.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import mean, median
from typing import Any, NamedTuple, TypeVar

import huggingface_hub.constants
import torch
from datasets import Dataset
from transformers import PrinterCallback
from trl.trainer.grpo_config import GRPOConfig
from trl.trainer.grpo_trainer import GRPOTrainer

import logprobe
from loadtest import flags
from logprobe.trl import rollout_func, train_with_masks
from logprobe_workers.messages.options import DEFAULT_MODEL

TOLERANCE = 2e-4
# Every step has them all, so that the steps' rewards can be compared.
_PROMPTS = [
    "The price is",
    "The year was",
    "Her answer will be",
    "The total should have been about",
]

Value = TypeVar("Value")


class Time(NamedTuple):
    seconds: float
    cpu_seconds: float


@dataclass
class Step:
    tokens: int
    ours: Time
    trainers: Time | None  # of its own `generate`
    reward: float = 0
    difference: float = 0  # the largest between a token's two logprobs


def _timed(work: Callable[[], Value]) -> tuple[Value, Time]:
    began = time.perf_counter(), time.process_time()
    return work(), Time(time.perf_counter() - began[0], time.process_time() - began[1])


class _Run:
    """Watches a trainer's rollouts, rewards and losses."""

    def __init__(self, model: logprobe.Model, options: argparse.Namespace) -> None:
        self.steps: list[Step] = []
        self._options, self._rollouts = options, rollout_func(model)

    def rollouts(self, prompts: list[str], trainer: Any) -> dict[str, Any]:
        rollouts, ours = _timed(lambda: self._rollouts(prompts, trainer))
        trainers = None
        if (len(self.steps) + 1) % self._options.compare_every == 0:
            arguments: Any = rollouts["prompt_ids"], None, {}, trainer.num_generations
            _, trainers = _timed(lambda: trainer._generate_single_turn(*arguments))
        self.steps.append(Step(sum(map(len, rollouts["completion_ids"])), ours, trainers))
        return rollouts

    def digits(self, completions: list[str], **_: Any) -> list[float | None]:
        rewards = [sum(map(str.isdigit, text)) / self._options.tokens for text in completions]
        self.steps[-1].reward = mean(rewards)
        return [*rewards]

    def watch_losses(self, trainer: Any) -> None:
        """Compares the logprobs of the trainer's own pass for its loss with the sampler's."""
        score, compute_loss = trainer._get_per_token_logps_and_entropies, trainer._compute_loss
        logprobs = []

        def scored(*arguments: Any, **options: Any) -> Any:
            results = score(*arguments, **options)
            logprobs.append(results[0].detach())
            return results

        def compared(model: Any, inputs: dict[str, torch.Tensor]) -> Any:
            loss = compute_loss(model, inputs)
            differences = (logprobs.pop() - inputs["sampling_per_token_logps"]).abs()
            self.steps[-1].difference = differences[inputs["completion_mask"] == 1].max().item()
            _print_step(len(self.steps), self.steps[-1])
            return loss

        trainer._get_per_token_logps_and_entropies, trainer._compute_loss = scored, compared


def train(options: argparse.Namespace) -> list[Step]:
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # TRL reports each trainer it makes
    loading = logprobe.load(options.model, weight_updates=True, device="cpu", cache_slots=8192)
    with loading as model, tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            model_init_kwargs={"dtype": torch.float32},
            use_cpu=True,
            bf16=False,
            activation_checkpointing=False,
            max_steps=options.steps,
            learning_rate=options.learning_rate,
            lr_scheduler_type="constant",
            per_device_train_batch_size=len(_PROMPTS) * options.samples,
            num_generations=options.samples,
            max_completion_length=options.tokens,
            temperature=options.temperature,
            top_p=options.top_p,
            seed=options.seed,
            save_strategy="no",
            disable_tqdm=True,
        )
        run = _Run(model, options)
        trainer = GRPOTrainer(
            options.model,
            reward_funcs=[run.digits],
            args=config,
            train_dataset=Dataset.from_dict({"prompt": _PROMPTS}),
            rollout_func=run.rollouts,
        )
        trainer.remove_callback(PrinterCallback)
        train_with_masks(trainer)
        run.watch_losses(trainer)
        trainer.train()
    return run.steps


def _print_step(number: int, step: Step) -> None:
    line = f"step {number:3}  reward {step.reward:.3f}  difference {step.difference:.1e}"
    line += f"  {step.tokens} tokens in {step.ours.seconds:.2f} s"
    own = "" if step.trainers is None else f"; its own generate {step.trainers.seconds:.2f} s"
    print(line + own, flush=True)


def _print_summary(steps: list[Step]) -> None:
    third = max(1, len(steps) // 3)
    first, last = (mean(step.reward for step in part) for part in (steps[:third], steps[-third:]))
    print(f"reward: {first:.3f} in the first third, {last:.3f} in the last")
    print(f"largest difference in a logprob: {max(step.difference for step in steps):.1e}")
    pairs = [(step.ours, step.trainers) for step in steps if step.trainers is not None]
    for at, clock in enumerate(("seconds", "CPU-seconds") if pairs else ()):
        ours, own = (median(pair[side][at] for pair in pairs) for side in (0, 1))
        print(f"median {clock}: {ours:.2f} with the update, {own:.2f} its own: {ours / own:.2f}")


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = flags.create_parser("grpo", __doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--samples", type=int, default=4, help="for each of the four prompts")
    parser.add_argument("--tokens", type=int, default=32, help="of a completion, at most")
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--top-p", type=float, default=1.0)
    parser.add_argument("--learning-rate", type=float, default=1.5e-4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--compare-every", type=int, default=3, help="steps, with its own generate")
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> int:
    _print_summary(steps := train(parse(arguments)))
    return int(not all(step.difference <= TOLERANCE for step in steps))


if __name__ == "__main__":
    sys.exit(main())
