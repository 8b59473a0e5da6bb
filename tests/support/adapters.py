"""Adapters as `peft` makes them, and the models that it merges them into."""

import asyncio
import copy
import warnings

import peft
import torch

from logprobe_workers.engine.runners.adapter_weights import linear_layers
from serve_app.api.planning.adapter_files import read_adapter
from serve_app.api.planning.adapter_registry import AdapterRegistry
from tests.support.bench import Bench, assert_reports_match, job


def save_adapter(model, folder, seed=0, **settings):
    """Returns the merged model. Both factors are random, so the adapter moves every logprob."""
    usual = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False}
    torch.manual_seed(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of GPT-2's transposed weights, and of a nameless base
        adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**usual | settings))
        adapted.save_pretrained(folder, save_embedding_layers=False)
        return adapted.merge_and_unload().eval()


def stored_adapter(folder):
    async def store():
        registry = AdapterRegistry()
        await registry.put("name", read_adapter(str(folder)), False, lambda _: asyncio.sleep(0))
        return (await registry.find("name")).adapter

    return asyncio.run(store())


def linear_paths(model):
    """The layers that the engine can adapt in every family: it refuses the rest by name."""
    refused = ("lm_head", "embed_out", "kv_b_proj", "dt_proj", "router", "project_out")
    return [
        layer.path
        for layer in linear_layers(model)
        if not any(part in layer.path for part in refused)
        # peft itself refuses these in Mamba's kin.
        and not ("mixer.out_proj" in layer.path or "mamba.out_proj" in layer.path)
    ]


def assert_adapters_share_steps(runner, model, folder, asked=None, **sizes):
    """Two adapters of other ranks and layers beside the base, on the same prompts."""
    paths = linear_paths(model)
    models = [
        model,
        save_adapter(model, folder / "1", 1, target_modules=paths),
        save_adapter(model, folder / "2", 2, target_modules=paths[1::2], r=3, use_rslora=True),
    ]
    bench = Bench(runner, **sizes)
    for number in (1, 2):
        runner.adapters.load(number, stored_adapter(folder / str(number)))
    prompt = list(range(300, 313))
    echo = asked or job(prompt, prompt[:9] + prompt[:2], max_tokens=4, top_k=2)
    tasks = [bench.add(echo, adapter=number) for number in range(3)]
    bench.finish()
    assert not bench.errors
    for task, merged in zip(tasks, models, strict=True):
        assert_reports_match(bench.reports(task), echo, merged)
    base, first, second = (bench.reports(task)[0].scored["logprobs"] for task in tasks)
    assert min(abs(a - b).max() for a, b in ((base, first), (base, second), (first, second))) > 0.01
    return bench
