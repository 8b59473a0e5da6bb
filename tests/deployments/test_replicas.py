"""The two worker deployments' classes, called directly."""

import asyncio
import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from logprobe_workers.deployments.engine_replica import EngineReplica
from logprobe_workers.deployments.pinning import ENGINE, TOKENIZER, Pins
from logprobe_workers.deployments.tokenizer_service import TokenizerService
from logprobe_workers.messages.jobs import GenerationJob
from logprobe_workers.messages.options import ModelOptions
from logprobe_workers.text.requests import EncodeRequest
from tests.support.serving import held_steps

JOB = GenerationJob((np.array([5, 6]),), (2,))


@pytest.fixture
def options(tiny_folder):
    return ModelOptions(model=tiny_folder, device="cpu", cache_slots=256)


@pytest.fixture
def replica(options):
    replica = EngineReplica(options, step_timeout=60)
    yield replica
    replica._engine.close()


async def last_answer(replica, *arguments):
    return [answer async for answer in replica.run(JOB, *arguments)][-1]


def test_a_dead_thread_fails_the_health_check_and_turns_jobs_away(replica):
    async def scenario():
        await replica.check_health()
        replica._engine._core.step = lambda flush: 1 / 0
        assert (await last_answer(replica)).code == "engine_stopped"
        replica._engine._thread.join()
        with pytest.raises(RuntimeError, match="died"):
            await replica.check_health()
        assert (await last_answer(replica)).code == "engine_unavailable"

    asyncio.run(scenario())


def test_a_stuck_thread_fails_the_health_check_for_good_and_lets_its_jobs_go(replica):
    async def scenario():
        with held_steps(replica._engine) as until_held:
            waiting = asyncio.create_task(last_answer(replica))
            await asyncio.to_thread(until_held)
            await replica.check_health()
            replica._engine._step_began -= 61
            with pytest.raises(RuntimeError, match="60 seconds"):
                await replica.check_health()
            assert (await waiting).code == "engine_stopped"
        await asyncio.sleep(0.1)
        with pytest.raises(RuntimeError, match="60 seconds"):
            await replica.check_health()

    asyncio.run(scenario())


def test_a_job_between_two_samples_shows_in_the_next(replica):
    async def scenario():
        await last_answer(replica)
        return [(await replica.record_autoscaling_stats())["was_used"] for _ in range(2)]

    assert asyncio.run(scenario()) == [1, 0]


def test_calls_meant_for_another_model_are_refused(replica, options):
    tokenizer, request = TokenizerService(options), EncodeRequest(("The",), ("prompt",), 100)

    async def codes(**changes):
        """For calls from the ingress of a build with these options."""
        pins, own = Pins(), options.model_copy(update=changes)
        EngineReplica(own, pins=pins)._engine.close()
        TokenizerService(own, pins)
        meant = pins.get(ENGINE)
        answers = [await replica.describe(meant), await last_answer(replica, meant)]
        meant = pins.get(TOKENIZER)
        answers += [await tokenizer.describe(meant), await tokenizer.encode(request, meant)]
        return [getattr(answer, "code", None) == "model_changed" for answer in answers]

    assert asyncio.run(codes(cache_slots=512, device="auto")) == [False] * 4
    assert asyncio.run(codes(max_model_len=100)) == [True] * 4
    other = asyncio.run(codes(dtype="bfloat16", chat_template="{{ messages }}"))
    assert other == [True] * 4


def test_long_texts_take_turns_and_hold_up_no_short_one(options):
    tokenizer, released, begun = TokenizerService(options), threading.Event(), []
    tokenizer._text.encode = lambda asked: (
        begun.append(asked) or asked.size < 9 or released.wait(60)
    )

    def encode(size):
        return asyncio.ensure_future(
            tokenizer.encode(EncodeRequest(("a" * size,), ("prompt",), size))
        )

    async def scenario():
        long = [encode(size) for size in (1_800_000, 100_000) for _ in range(40)]
        await encode(3)
        assert not any(call.done() for call in long)
        assert sum(asked.size > 10**6 for asked in begun) <= 1
        released.set()
        await asyncio.gather(*long)

    asyncio.run(scenario())


def test_a_model_s_own_code_runs_only_when_trusted(options, tmp_path, monkeypatch):
    folder, marker = shutil.copytree(options.model, tmp_path / "model"), tmp_path / "ran"
    (folder / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        f"open({str(marker)!r}, 'w').close()\n"
        "class OwnConfig(LlamaConfig): pass\n"
        "class OwnModel(LlamaForCausalLM): config_class = OwnConfig\n"
    )
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    (folder / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path))
    options = options.model_copy(update={"model": str(folder)})
    TokenizerService(options)
    EngineReplica(options)._engine.close()
    assert not marker.exists()
    TokenizerService(options.model_copy(update={"trust_remote_code": True}))
    assert marker.exists()


def test_a_tokenizer_s_process_does_without_torch(tiny_folder):
    program = (
        "import sys\n"
        "from logprobe_workers.deployments.tokenizer_service import (\n"
        "    ModelOptions, TokenizerService)\n"
        f"TokenizerService(ModelOptions(model={tiny_folder!r}))\n"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, cwd=Path(__file__).parents[2])
