"""Random packed weights in each layout that a format is repacked to."""

import copy
from itertools import cycle

import torch
from torch import bfloat16, float16, float32, int8, uint8

from logprobe_workers.checkpoints.packing.codes import Encoding, pack_codes
from logprobe_workers.checkpoints.packing.tensor import PackedTensor
from logprobe_workers.checkpoints.packing.weights import (
    WHOLE_ROW,
    Factor,
    Layout,
    Order,
    PackedWeights,
)

_K16, _K32 = ((float16, 256), (int8, 16)), ((float16, 256), (uint8, 32))

LAYOUTS = {
    "Q8_0": Layout(Encoding(8, zero=128), ((float16, 32),), ()),
    "Q4_0": Layout(Encoding(4, zero=8), ((float16, 32),), ()),
    "Q5_1": Layout(Encoding(5), ((float16, 32),), ((float16, 32),)),
    "Q2_K": Layout(Encoding(2), _K16, _K16),
    "Q3_K": Layout(Encoding(3, zero=4), _K16, ()),
    "Q4_K": Layout(Encoding(4), _K32, _K32),
    "Q6_K": Layout(Encoding(6, zero=32), _K16, ()),
    "IQ4_XS": Layout(Encoding(4, "iq4"), ((float16, 256), (int8, 32)), ()),
    "MXFP4": Layout(Encoding(4, "e2m1"), ((bfloat16, 32),), ()),
    "NVFP4": Layout(Encoding(4, "e2m1"), ((float16, 16), (float32, WHOLE_ROW)), ()),
    "FP8": Layout(Encoding(8, "e4m3"), ((float32, 128),), ()),
    "AWQ": Layout(Encoding(4), ((float16, 96),), ((float16, 96), (uint8, 96))),
    "GPTQ": Layout(Encoding(4), ((float16, 128),), ((float16, 128), (uint8, 128))),
}
_SPREADS = {"iq4": 70, "e2m1": 3, "e4m3": 100}


def random_weights(name, rows, depth, orders=0, seed=0):
    """Weights of about 1 / sqrt(depth). With `orders`, each equal share of the rows has one."""
    layout, generator = LAYOUTS[name], torch.Generator().manual_seed(seed)
    encoding = layout.encoding
    codes = torch.randint(2**encoding.bits, (rows, depth), generator=generator, dtype=uint8)
    if encoding.kind == "e4m3":
        codes[codes & 127 == 127] = 3  # not NaN

    def factors(kinds, size):
        for place, (dtype, span) in enumerate(kinds):
            values = torch.rand(rows, -(-depth // span), generator=generator) + 0.5
            if dtype == int8:
                values *= torch.randn(values.shape, generator=generator).sign()
            yield Factor((values * (8 if place else size / 8 ** (len(kinds) - 1))).to(dtype), span)

    spread, order = _SPREADS.get(encoding.kind, 2**encoding.bits / 3), None
    if orders:
        columns = torch.rand(orders, depth, generator=generator).argsort().int()
        order = Order(columns, torch.arange(orders).repeat_interleave(rows // orders).int())
    scales = tuple(factors(layout.scales, depth**-0.5 / spread))
    offsets = tuple(factors(layout.offsets, 1.4 * depth**-0.5))
    if name == "GPTQ":  # as in real files, an offset is a whole number of the scale's steps
        offsets = scales[0], offsets[1]
    return PackedWeights(encoding, depth, pack_codes(codes, encoding.bits), scales, offsets, order)


def random_tensor(name, *shape, orders=0, seed=0):
    rows = torch.Size(shape[:-1]).numel()
    return PackedTensor(random_weights(name, rows, shape[-1], orders, seed)).view(shape)


def pack_model(model, names=("Q4_K", "Q4_K", "Q4_K", "Q6_K", "MXFP4")):
    """Gives the model random packed matrices. Returns it, and a copy that has their values."""
    widened, layouts = copy.deepcopy(model), cycle(names)
    for seed, (path, old) in enumerate(list(model.named_parameters())):
        owner, _, last = path.rpartition(".")
        if old.ndim < 2 or "bias" in last or "conv" in path:
            continue
        is_transposed = getattr(model.get_submodule(owner), "is_transposed", False)
        new = random_tensor(next(layouts), *(old.mT if is_transposed else old).shape, seed=seed)
        new = torch.nn.Parameter(new.mT if is_transposed else new, requires_grad=False)
        widened.get_parameter(path).data = new.dequantized().contiguous()
        for module in model.modules():
            module._parameters.update({k: new for k, x in module._parameters.items() if x is old})
    return model, widened
