"""Records recurrent layers as they decode, so that a prompt's tokens get the same arithmetic.

Every family's mixer advances its states through a few functions of its module, which have the same
names in all. These stand in for them while a model is traced. Their first axis is a batch of 1.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import ACT2FN

from logprobe_workers.engine.kernels.program import History, Scan
from logprobe_workers.engine.runners.tracing.tracer import Tracer, without_broadcast

_replacing = threading.Lock()


@contextmanager
def tracing_recurrences(tracer: Tracer, mixers: list[nn.Module]) -> Iterator[None]:
    def either(own: Callable[..., Any], ours: Callable[..., Any], *given: Any, **named: Any) -> Any:
        # Another thread may be running another model of the family.
        return ours(tracer, *given, **named) if tracer.is_traced(given) else own(*given, **named)

    with _replacing, ExitStack() as cleanup:
        for module in {sys.modules[type(mixer).__module__] for mixer in mixers}:
            for name in _STAND_INS.keys() & vars(module).keys():
                cleanup.callback(setattr, module, name, own := getattr(module, name))
                setattr(module, name, partial(either, own, _STAND_INS[name]))
        yield


def _convolve(
    tracer: Tracer,
    inputs: Tensor,  # [1, channels, 1]
    state: Tensor,
    weight: Tensor,  # [channels, length]
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    history = tracer.record(History, tracer.new(weight.T.shape), inputs.flatten().contiguous())
    output = (history * weight.T).sum(0)
    output = output if bias is None else output + bias
    output = output if activation is None else ACT2FN[activation](output)
    return output.view(inputs.shape)


def _scan(
    tracer: Tracer, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, *beta: Tensor
) -> Tensor:
    decay = decay.contiguous().expand(len(value), key.shape[1], value.shape[1])
    query, key, value, *rest = (part.contiguous() for part in (query, key, value, *beta))
    return tracer.record(Scan, tracer.new(value.shape), query, key, value, decay, *rest)


def _delta_rule(
    tracer: Tracer,
    query: Tensor,  # [1, 1, key heads, keys]
    key: Tensor,
    value: Tensor,  # [1, 1, heads, values]
    g: Tensor,  # the log of the decay: [1, 1, heads], or with Kimi's one more axis of keys
    beta: Tensor,
    initial_state: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    if use_qk_l2norm_in_kernel:
        query, key = (x * ((x * x).sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (query, key))
    query, decay = query / query.shape[-1] ** 0.5, g.exp().view(value.shape[2], -1, 1)
    output = _scan(tracer, query[0, 0], key[0, 0], value[0, 0], decay, beta[0, 0])
    return output.view(value.shape), initial_state


def _state_space(
    tracer: Tracer,
    state: Tensor,
    inputs: Tensor,  # Mamba: [1, channels]; Mamba-2: [1, heads, channels]
    step: Tensor,  # as the inputs
    rates: Tensor,  # A: [channels, states], or [heads, channels, states]
    key: Tensor,  # B: [1, states], or [1, groups, states]
    query: Tensor,  # C
    skip: Tensor | None = None,  # D
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    z: Tensor | None = None,
    **_: Any,
) -> Tensor:
    step = without_broadcast(step)  # Mamba-2 has one step and one rate for all of a head's channels
    step = step if dt_bias is None else step + without_broadcast(dt_bias)
    step = functional.softplus(step) if dt_softplus else step
    decay = (step[0, ..., None, :] * without_broadcast(rates).mT).exp()
    query, key, value = (x.reshape(-1, x.shape[-1]) for x in (query, key, step * inputs))
    output = _scan(tracer, query, key, value, decay).view(inputs.shape)
    output = output if skip is None else output + inputs * skip
    return output if z is None else output * functional.silu(z)


_STAND_INS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_update": _convolve,
    "torch_recurrent_gated_delta_rule": _delta_rule,
    "recurrent_kimi_delta_attention": _delta_rule,
    "mamba_selective_state_update": _state_space,
    "mamba2_selective_state_update": _state_space,
}
