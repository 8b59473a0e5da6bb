"""The benchmark and the limit trials, at small sizes."""

import asyncio
import json
import os
import re
import shutil
from dataclasses import replace

import pytest
import torch

from loadtest import (
    adapter_speed,
    benchmark,
    front,
    instant_model,
    limits,
    quantized_memory,
    teacher,
    updates,
)
from logprobe_workers.engine.runners.stored_weights import compute_in_float32, has_packed_weights
from logprobe_workers.engine.startup.weights import widening
from serve_app.settings import Settings
from tests.engine.startup.test_quantized import loaded
from tests.support.local import local_server
from tests.support.oracle import token_logprobs
from tests.support.seeing import seeing_folder


def test_benchmark_runs_every_workload(local, tmp_path):
    path = tmp_path / "figures.json"
    benchmark.main(["--url", f"{local.url}/v1", "--scale=0.05", "--seed=1", f"--json={path}"])
    figures = json.loads(path.read_text())
    assert list(figures) == list(benchmark.WORKLOADS)
    assert all(value > 0 for workload in figures.values() for value in workload.values())
    tokens = {name: workload.get("tokens") for name, workload in figures.items()}
    assert (tokens["chat"], tokens["chat-plain"], tokens["chat-single"]) == (64, 64, 4)
    assert (tokens["fewshot"], tokens["perplexity"]) == (2 * 4 * 255, 255)  # the window is 256


def test_the_teacher_benchmark_compares_the_two_routes(local, monkeypatch, capsys):
    flags = [f"--url={local.url}", f"--peer={local.url}", "--scale=0.1", "--seed=1"]
    assert teacher.main(flags) == 0
    assert capsys.readouterr().out.count("rows 160,") == 2
    request = teacher.wire.columns_request
    monkeypatch.setattr(
        teacher.wire, "columns_request", lambda *own: request(*own) | {"logprobs_temperature": 2}
    )
    assert teacher.main(flags) == 1


def test_the_update_benchmark_sees_both_copies(tiny_folder, tmp_path, capsys):
    updates.save_copies(tiny_folder, tmp_path)
    entry = {"weight_updates": True}
    with local_server(tiny_folder, model_settings=entry, weights_root=str(tmp_path)) as api:
        assert updates.measure(api.url, os.getpid(), tmp_path, 4, torch.float32)
        shutil.copytree(tmp_path / "a", tmp_path / "b", dirs_exist_ok=True)
        assert not updates.measure(api.url, os.getpid(), tmp_path, 2, torch.float32)
    assert capsys.readouterr().out.count("ratio") == 2


def test_the_adapter_benchmark_times_both_models(tiny_folder, capsys, monkeypatch):
    monkeypatch.setattr(adapter_speed, "configure_cpu", lambda _: None)
    adapter_speed.main([f"--model={tiny_folder}", "--rounds=1", "--dora", "--json"])
    rows = json.loads(capsys.readouterr().out)
    assert [row["streams"] for row in rows] == [1, 16]
    assert all(row["share"] == row["adapter"] / row["base"] > 0 for row in rows)


def test_every_limit_has_a_trial():
    bounds = {name for name in Settings.model_fields if name.startswith("max_")}
    tried = {case.limit for case in limits.cases(Settings())}
    of_the_server = {"max_ingress_replicas", "max_loras"}  # neither bounds the size of a request
    of_updates = {"max_bucket_bytes", "max_buckets"}  # a trial must not change the model
    assert tried == bounds - of_the_server - of_updates | {"request_timeout"}


def test_trials_fall_on_both_sides_of_each_limit(tiny_folder, capsys):
    low = {"max_body_bytes": 200_000, "max_text_chars": 5000, "max_prompts": 50, "max_n": 4}
    low |= {"max_choices": 8, "max_search_nodes": 16, "max_grammar_bytes": 400}
    low |= {"max_watch_tokens": 8, "max_top_logprobs": 9, "max_reported_values": 2000}
    low |= {"max_top_k": 9, "max_binary_bytes": 20_000, "max_group_ids": 100}
    settings = Settings(**low)
    with local_server(tiny_folder, **low) as api:
        for case in limits.cases(settings):
            # The outcome of waiting depends on time.
            if case.limit not in {*limits.WAITING, *limits.OF_IMAGES}:
                passed = asyncio.run(limits.try_case(api.url, os.getpid(), case, settings))
                assert passed, capsys.readouterr().out
        [samples] = [case for case in limits.cases(settings) if case.limit == "max_n"]
        assert not asyncio.run(limits.try_case(api.url, os.getpid(), samples, Settings(max_n=5)))
    assert "| `max_n` | samples | 5 | 400 (expected 200) |" in capsys.readouterr().out


def test_trials_fall_on_both_sides_of_the_limits_on_images(capsys):
    low = {"max_images": 2, "max_image_pixels": 10_000}
    settings = Settings(**low)
    with local_server(seeing_folder("smolvlm"), **low) as api:
        for case in limits.cases(settings):
            if case.limit in limits.OF_IMAGES:
                assert asyncio.run(limits.try_case(api.url, os.getpid(), case, settings))
    assert re.findall(r"\| (\d00) \|", capsys.readouterr().out) == ["200", "400"] * 2


def test_the_front_s_loads_run_on_the_instant_model(tmp_path, capsys):
    instant_model.main([str(tmp_path)])
    names = [name for name in front.LOADS if not name.startswith("chat-256")]
    with local_server(str(tmp_path)) as api:
        front.main([f"--url={api.url}", f"--pid={os.getpid()}", "--scale=0.01", "--only", *names])
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == names


@pytest.mark.parametrize("name", ["Q4_K_M", "AWQ", "MXFP4"])
def test_the_random_quantised_models_are_packed_and_nearly_uniform(tmp_path, name):
    model = quantized_memory.MODELS[name]
    sizes = model.sizes | quantized_memory._TINY | {"vocab_size": 512}
    found = loaded(quantized_memory.written(replace(model, sizes=sizes), tmp_path))
    assert has_packed_weights(found)
    assert widening(found) is None
    compute_in_float32(found)
    assert all(-9 < logprob < -4 for logprob in token_logprobs(found, list(range(300, 310))))
