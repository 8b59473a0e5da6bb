"""The attention functions that transformers' models call when they run packed.

Layers are told apart by the order of their calls. A pass's state reaches them through a context
variable, since not every model hands its arguments on.
"""

from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from logprobe_workers.engine.kernels.interface import AttentionCall, Layer
from logprobe_workers.engine.kernels.program import AttentionRule
from logprobe_workers.engine.runners.architecture import MaskRule, sliding_window
from logprobe_workers.engine.runners.latent import keep_latent, latent_of
from logprobe_workers.engine.runners.output_head import backbone_of
from logprobe_workers.engine.runners.runner import UnsupportedModelError, context_value

_IMPLEMENTATION = "logprobe_packed"
_FIRST_PASS = "logprobe_first_pass"
IMPLEMENTATIONS = (_IMPLEMENTATION, _FIRST_PASS)
# Arguments that models hand to attention and that have no bearing on its result here.
_HARMLESS = frozenset(
    {
        *("dropout", "position_ids", "use_cache", "cache_position", "return_dict"),
        *("output_attentions", "output_hidden_states", "output_router_logits"),
        *("logits_to_keep", "is_causal", "sliding_window"),  # the mask decides on the last two
        *("scaling", "softcap", "s_aux"),  # the first pass has noted these
    }
)

_pass: ContextVar[Iterator[AttentionCall]] = ContextVar("pass")
_first_pass: ContextVar[tuple[list[Layer], int]] = ContextVar("first pass")


def install_attention(model: Any, window: int) -> tuple[list[Layer], Tensor]:
    """Make the model call our attention. Returns its layers, with pools of one slot, and a final
    hidden state [1, hidden]. A model without attention, such as Mamba, has no layers here."""
    layers: list[Layer] = []
    AttentionInterface.register(_FIRST_PASS, _note_layer)
    AttentionMaskInterface.register(_FIRST_PASS, _describe_mask)
    keep_latent(model, IMPLEMENTATIONS)
    model.set_attn_implementation(_FIRST_PASS)
    first = torch.zeros((1, 1), dtype=torch.int64, device=model.device)
    with context_value(_first_pass, (layers, window)):
        output = backbone_of(model)(input_ids=first, position_ids=first, use_cache=False)
    # For a name without a mask function, transformers does no work on masks.
    AttentionInterface.register(_IMPLEMENTATION, _packed_attention)
    model.set_attn_implementation(_IMPLEMENTATION)
    return layers, output.last_hidden_state[0]


def attending(calls: Sequence[AttentionCall]) -> Any:
    """A context in which one forward pass's attention layers make these calls, in order."""
    return context_value(_pass, iter(calls))


def _describe_mask(*, mask_function: MaskRule, device: torch.device, **_: Any) -> Tensor:
    """Stands in for a mask in the first pass, and carries its rule to the layers that get it."""
    mask = torch.zeros(1, 1, 1, 1, device=device)
    vars(mask)["rule"] = mask_function
    return mask


def _note_layer(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    _refuse_unknown(others)
    if (mask_rule := getattr(attention_mask, "rule", None)) is None:
        raise UnsupportedModelError("it makes its own attention mask")
    layers, window = _first_pass.get()
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    rule = AttentionRule(scale, sliding_window(mask_rule, window), softcap)
    keys, values = (part.new_empty((1, part.shape[1], part.shape[3])) for part in (key, value))
    sinks = None if s_aux is None else s_aux.detach().float()  # an update writes it in place
    if sinks is not None and (type(sinks) is not Tensor or sinks.shape != query.shape[1:2]):
        raise UnsupportedModelError("its attention sinks are not one to a head")
    latent = latent_of(module)
    layers.append(Layer(keys, values if latent is None else keys, query.shape[1], rule, sinks))
    output = query.new_zeros((1, query.shape[2], query.shape[1], value.shape[3]))
    return output if latent is None else latent.output(output), None


def _packed_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *scaling_and_softcap: Any,
    **others: Any,
) -> tuple[Tensor, None]:
    _refuse_unknown(others)
    if attention_mask is not None:
        raise UnsupportedModelError("it makes its own attention mask")
    if (latent := latent_of(module)) is not None:
        return latent.output(_attend(latent.query(query), key, value)), None
    return _attend(query, key, value), None


def _refuse_unknown(arguments: dict[str, Any]) -> None:
    if unknown := [
        name for name in arguments if name not in _HARMLESS and arguments[name] is not None
    ]:
        raise UnsupportedModelError(f"its attention takes {', '.join(unknown)}")


def _attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """[1, heads, tokens, dim] -> [1, tokens, heads, value dim]"""
    attention, layer, inputs = next(_pass.get())
    by_token = query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1)
    return attention(layer, *by_token, inputs).contiguous()[None]
