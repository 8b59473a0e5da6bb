"""Makes a model from `load` or `connect` the sampler of TRL's `GRPOTrainer`."""

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import numpy as np

from logprobe.aliases import Json
from logprobe.errors import LogprobeError
from logprobe.model import Model

# The keys of `GRPOConfig.generation_kwargs` that are served, with their names in `generate`.
_GENERATION_KWARGS = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens"} | {
    name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
}
_MASK_AT = 5  # in what `GRPOTrainer._generate` returns; the extra fields follow it


def rollout_func(model: Model) -> Callable[[list[Any], Any], Json]:
    """Returns a function for `GRPOTrainer(rollout_func=...)`. It sends the trainer's weights to
    `model` when they have changed, and samples with the trainer's settings."""
    return _Rollouts(model)


def train_with_masks(trainer: Any) -> None:
    """Has the trainer normalise its logprobs over the tokens that the sampler could draw, as it
    does with vLLM. By itself it takes no `sampling_mask` from a `rollout_func`."""
    generate = trainer._generate

    def with_masks(prompts: list[Any]) -> tuple[Any, ...]:
        parts = list(generate(prompts))
        if parts[_MASK_AT] is not None or not isinstance(parts[_MASK_AT + 1], dict):
            raise LogprobeError("`train_with_masks` needs `rollout_func`, and TRL 1.20's trainer.")
        parts[_MASK_AT] = parts[_MASK_AT + 1].get("sampling_mask")
        return tuple(parts)

    trainer._generate = with_masks


class _Rollouts:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._sent: tuple[weakref.ref[Any], int, int] | None = None  # trainer, step and writes
        self._calls = 0  # since then

    def __call__(self, prompts: list[Any], trainer: Any) -> Json:
        """`prompts` has each prompt once for each of its completions."""
        options = _sampling_options(trainer)
        prompt_ids, images, _ = trainer._tokenize_prompts(prompts)
        _check_supported(trainer, images)
        step, process = trainer.state.global_step, trainer.accelerator.process_index
        # Loading a checkpoint, such as the best one at the end, changes the weights but no step.
        writes = sum(parameter._version for parameter in trainer.model.parameters())
        if self._sent != (now := (weakref.ref(trainer), step, writes)):
            self._send_weights(trainer)
            self._sent, self._calls = now, 0
        self._calls += 1
        seeds = np.random.SeedSequence([trainer.args.seed, process, step, self._calls])
        runs = [len(list(run)) for _, run in groupby(prompt_ids)]
        count = math.gcd(trainer.num_generations, *runs)
        samples = self._model.generate(
            prompt_ids[::count],
            n=count,
            seed=int(seeds.generate_state(1, np.uint64)[0]),
            ignore_eos=True,  # the trainer takes only its own end tokens for ends
            stop_token_ids=trainer.eos_token_ids,
            sampling_mask=True,
            progress=False,
            **options,
        )
        if any(sample.finish_reason == "abort" for sample in samples):
            raise LogprobeError("Another client has paused the server, which cut rollouts short.")
        rollouts: Json = {
            "prompt_ids": prompt_ids,
            "completion_ids": [sample.ids.tolist() for sample in samples],
            "logprobs": [sample.sampling_logprobs.tolist() for sample in samples],
            "weight_versions": [sample.weight_versions for sample in samples],
        }
        if samples[0].sampling_mask is not None:
            rollouts["sampling_mask"] = [sample.sampling_mask for sample in samples]
        return rollouts

    def _send_weights(self, trainer: Any) -> None:
        accelerator = trainer.accelerator
        accelerator.wait_for_everyone()  # no process may still be sampling from a shared server
        # Every process merges, so that all copies are rounded alike.
        with _merged_weights(accelerator.unwrap_model(trainer.model)) as weights:
            if accelerator.is_main_process or self._model.in_process:
                self._model.update_weights(weights)
        accelerator.wait_for_everyone()


def _sampling_options(trainer: Any) -> Json:
    given = trainer.args.generation_kwargs or {}
    if unknown := sorted(given.keys() - _GENERATION_KWARGS.keys()):
        raise LogprobeError(f"`generation_kwargs` has {unknown}, which logprobe does not take.")
    return {
        "max_tokens": trainer.max_completion_length,
        "temperature": trainer.temperature,
        "top_p": trainer.top_p,
        "top_k": trainer.top_k,
        "min_p": trainer.min_p,
        "repetition_penalty": trainer.repetition_penalty,
    } | {_GENERATION_KWARGS[name]: value for name, value in given.items()}


def _check_supported(trainer: Any, images: object) -> None:
    if images is not None or trainer.tools:
        raise LogprobeError("`rollout_func` samples one turn of text, without images or tools.")
    deepspeed = trainer.accelerator.state.deepspeed_plugin
    if trainer.is_fsdp_enabled or (deepspeed is not None and deepspeed.zero_stage == 3):
        raise LogprobeError("`rollout_func` needs whole weights, which FSDP and ZeRO-3 split.")


@contextmanager
def _merged_weights(module: Any) -> Iterator[Any]:
    """Gives the module, or a PEFT model's merged weights under the base model's names."""
    if not hasattr(module, "peft_config"):
        yield module
        return
    module.merge_adapter()
    try:
        yield {
            name.replace(".base_layer", "").replace(
                f".modules_to_save.{module.active_adapter}", ""
            ): x
            for name, x in module.get_base_model().named_parameters()
            if module.prefix not in name and ".original_module." not in name
        }
    finally:
        module.unmerge_adapter()
