"""Adapters as `peft` makes them, and its own models with them."""

import asyncio
import copy
import warnings

import peft
import torch

from logprobe_workers.engine.runners.adapter_targets import targets_of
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


def save_trained(model, folder, seed=0, save_embedding_layers="auto", **settings):
    """Returns the model with the adapter as `peft` loads it, unmerged. All that would be trained is
    moved: the factors, DoRA's magnitudes, and `modules_to_save`."""
    usual = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False}
    torch.manual_seed(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # also of tied layers
        adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**usual | settings))
        for name, values in adapted.named_parameters():
            if "lora_embedding" in name:
                values.data *= 0.2
            elif "magnitude" in name:  # an embedding's began with its larger factors
                is_embedding = (
                    "embedding" in type(adapted.get_submodule(name[:-7])).__name__.lower()
                )
                values.data *= (0.1 if is_embedding else 1) * (0.7 + 0.6 * torch.rand(values.shape))
            elif "modules_to_save" in name:
                values.data += 0.1 * torch.randn(values.shape)
        adapted.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return load_trained(model, folder)


def load_trained(model, folder):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return peft.PeftModel.from_pretrained(copy.deepcopy(model), folder).eval()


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
        for layer in targets_of(model)
        if layer.kind == "linear"
        and not any(part in layer.path for part in refused)
        # peft itself refuses these in Mamba's kin.
        and not ("mixer.out_proj" in layer.path or "mamba.out_proj" in layer.path)
    ]


def save_two(model, folder, ranks=(4, 3)):
    """Saves two adapters of other ranks and layers into the folders 1 and 2, and returns `peft`'s
    models. The first has its own embedding, head and norms. The second is DoRA, with patterns, and
    also on the embedding and the head."""
    paths, targets = linear_paths(model), targets_of(model)
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    outer = [path for path, layer in model.named_modules() if layer in ends]
    norms = [layer.path for layer in targets if layer.kind == "norm"]
    first = {"target_modules": paths, "modules_to_save": outer + norms}
    second = {"target_modules": paths[1::2] + outer, "use_rslora": True, "use_dora": True}
    second |= {"rank_pattern": {paths[1]: 9}, "alpha_pattern": {r".*\.1\..*": 2}}
    return [
        save_trained(model, folder / str(number), number, r=rank, **settings)
        for number, rank, settings in zip((1, 2), ranks, (first, second), strict=True)
    ]


def assert_adapters_share_steps(runner, model, folder, asked=None, **sizes):
    """The adapters of `save_two` beside the base, on the same prompts."""
    models = [model, *save_two(model, folder)]
    bench = Bench(runner, **sizes)
    for number in (1, 2):
        runner.adapters.load(number, stored_adapter(folder / str(number)))
    prompt = list(range(300, 313))
    echo = asked or job(prompt, prompt[:9] + prompt[:2], max_tokens=4, top_k=2)
    tasks = [bench.add(echo, adapter=number) for number in range(3)]
    bench.finish()
    assert not bench.errors
    for task, expected in zip(tasks, models, strict=True):
        assert_reports_match(bench.reports(task), echo, expected)
    base, first, second = (bench.reports(task)[0].scored["logprobs"] for task in tasks)
    assert min(abs(a - b).max() for a, b in ((base, first), (base, second), (first, second))) > 0.01
    return bench
