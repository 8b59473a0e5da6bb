"""TRL's real `GRPOTrainer`, with a tiny model as its sampler."""

import os
import re
from unittest.mock import patch

import numpy as np
import pytest
import torch

import logprobe
from logprobe.trl import rollout_func
from logprobe_workers.messages.options import DEFAULT_MODEL
from tests.support.local import local_server
from tests.support.oracle import assert_close
from tests.support.rollouts import sampled_from
from tests.support.server import ROOT

pytestmark = pytest.mark.usefixtures("loopback_only")

CHATS = [[{"role": "user", "content": text}] for text in ("Is the kettle on?", "Is snow white?")]


@pytest.fixture(autouse=True)
def _leave_no_trace(tmp_path, monkeypatch):
    """A trainer writes a folder and sets variables, and `load` sets the number of threads."""
    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with patch.dict(os.environ, OMP_NUM_THREADS="1", TRL_EXPERIMENTAL_SILENCE="1"):
        yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def served(tiny_folder):
    with (
        local_server(tiny_folder, model_settings={"weight_updates": True}) as api,
        logprobe.connect(api.url) as model,
    ):
        yield model


def trainer_of(folder, rollouts, peft_config=None, **settings):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    config = {"use_cpu": True, "bf16": False, "max_steps": 2, "learning_rate": 0.05}
    config |= {"per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 5}
    config |= {"save_strategy": "no", "disable_tqdm": True, "activation_checkpointing": False}
    return GRPOTrainer(
        folder,
        reward_funcs=lambda completion_ids, **_: [float(ids[0]) for ids in completion_ids],
        args=GRPOConfig(**config | settings),
        train_dataset=Dataset.from_dict({"prompt": CHATS}),
        peft_config=peft_config,
        rollout_func=rollouts,
    )


def test_the_manuals_example_trains(tiny_folder):
    [code] = re.findall(
        r"```python\n(# Not run at this size.*?)```",
        (ROOT / "docs/teaching.md").read_text(),
        re.DOTALL,
    )
    exec(code.replace(DEFAULT_MODEL, tiny_folder), names := {})
    with names["policy"] as policy:
        [sample] = policy.generate("The year was", max_tokens=3, seed=0)
    steps = names["trainer"].state.global_step
    assert [span["version"] for span in sample.weight_versions] == [str(steps + 1)]


def test_the_reward_rises_and_the_trainer_has_the_samplers_logprobs(tiny_folder, capsys):
    from loadtest import grpo

    flags = [f"--model={tiny_folder}", "--temperature=0.7", "--top-p=0.8", "--tokens=8"]
    flags += ["--samples=8", "--learning-rate=0.01", "--compare-every=24"]
    assert grpo.main([*flags, "--steps=24"]) == 0
    first, last = re.search(r"reward: (\S+) .*, (\S+) in", capsys.readouterr().out).groups()
    assert float(last) > float(first) + 0.3
    with patch.object(grpo, "train_with_masks"):  # each ratio is then off by the mass that was cut
        assert grpo.main([*flags, "--steps=1"]) == 1


def test_an_adapters_merged_weights_reach_a_server_once_for_each_step(tiny_folder, served):
    from peft import LoraConfig

    rollouts, seen = rollout_func(served), []

    def checked(prompts, trainer):
        for given in (rollouts(prompts, trainer), rollouts(prompts, trainer)):
            columns = (given[name] for name in ("prompt_ids", "completion_ids", "logprobs"))
            for prompt, ids, logprobs in zip(*columns, strict=True):
                rows = sampled_from(trainer.model, prompt, ids, temperature=0.8, top_k=50)
                assert_close(logprobs, rows[range(len(ids)), ids])
            seen.append(given)
        return given

    adapter = LoraConfig(target_modules=["q_proj", "down_proj"], modules_to_save=["lm_head"])
    overrides = {"temperature": 0.8, "generation_kwargs": {"top_k": 50}}
    (trainer := trainer_of(tiny_folder, checked, adapter, **overrides)).train()
    versions = [int(given["weight_versions"][0][0]["version"]) for given in seen]
    assert np.diff(versions).tolist() == [0, 1, 0]
    assert len({tuple(ids) for given in seen for ids in given["completion_ids"]}) == 32
    rollouts(CHATS, trainer)
    halved = {name: x / 2 for name, x in trainer.model.state_dict().items()}
    trainer.model.load_state_dict(halved)  # as of the best checkpoint, at the same step
    checked(CHATS, trainer)


def test_what_it_would_not_honour_is_refused(tiny_folder, served, local):
    trainer = trainer_of(tiny_folder, None, generation_kwargs={"num_beams": 2})
    with pytest.raises(logprobe.LogprobeError, match="num_beams"):
        rollout_func(served)(CHATS, trainer)
    trainer.args.generation_kwargs = None
    with (
        logprobe.connect(local.url) as fixed,
        pytest.raises(logprobe.LogprobeError, match="--weight-updates"),
    ):
        rollout_func(fixed)(CHATS, trainer)
    trainer.is_fsdp_enabled = True
    with pytest.raises(logprobe.LogprobeError, match="FSDP"):
        rollout_func(served)(CHATS, trainer)
