"""Oracles for what a rollout carries, from transformers' own samplers and routers."""

import numpy as np
import torch
import transformers

from tests.support.oracle import distributions, eager_model


def sampled_from(model, prompt, generated, temperature=1, top_k=0, top_p=1, min_p=0, penalty=1):
    """The log-distribution that transformers' `generate` would draw each generated token from."""
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(float(penalty)),
        transformers.TemperatureLogitsWarper(float(temperature or 1)),
        transformers.TopKLogitsWarper((top_k or 10**9) if temperature else 1),
        transformers.TopPLogitsWarper(float(top_p)),
        transformers.MinPLogitsWarper(float(min_p)),
    ]
    ids = torch.tensor([[*map(int, prompt), *map(int, generated)]])
    if penalty == 1:
        logits = torch.from_numpy(distributions(model, ids[0]))
    else:  # it goes by the sign of a logit
        with torch.inference_mode():
            logits = _module(model)(ids).logits[0].double()
    rows = [
        transformers.LogitsProcessorList(steps)(ids[:, :end], logits[None, end - 1].clone())
        for end in range(len(prompt), ids.shape[1])
    ]
    return torch.cat(rows).log_softmax(-1).numpy()


def masks_of(rows):
    return [np.flatnonzero(row > -np.inf).tolist() for row in rows]


def routers_choices(model, ids):
    """[tokens - 1, layers, k], as the routers return them, sorted. A dense layer has zeros."""
    model, chosen = _module(model), {}

    def note(number):
        def hook(_router, _inputs, outputs):
            [chosen[number]] = [x.numpy() for x in outputs if x.dtype == torch.int64]

        return hook

    hooks = [
        router.register_forward_hook(note(number))
        for number, layer in enumerate(model.model.layers)
        for router in layer.modules()
        if type(router).__name__.endswith("Router")
    ]
    with torch.inference_mode():
        model(torch.tensor([[*map(int, ids)]]), use_cache=False)
    for hook in hooks:
        hook.remove()
    zeros = 0 * next(iter(chosen.values()))
    layers = [chosen.get(number, zeros) for number in range(len(model.model.layers))]
    return np.sort(np.stack(layers, axis=1)[:-1])


def assert_routes_match(reports, job, model):
    for report in reports:
        prompt, generated = job.prompts[report.index // job.samples], report.generated
        parts = [report.routed_experts, *([generated["routed_experts"]] if len(generated) else [])]
        expected = routers_choices(model, [*prompt, *generated["ids"]])
        assert np.sort(np.concatenate(parts)).tolist() == expected.tolist()


def _module(model):
    return eager_model(model) if isinstance(model, str) else model
