"""The layout of packed weights, and the tensor that holds them."""

import pytest
import torch

from logprobe_workers.checkpoints.packing.codes import Encoding, pack_codes, unpack_codes
from logprobe_workers.checkpoints.packing.tensor import PackedTensor, plain
from logprobe_workers.checkpoints.packing.weights import Factor, Order, PackedWeights
from tests.support.packed import random_tensor

IDS = torch.tensor([[2, 0], [2, -1]])


@pytest.mark.parametrize("bits", range(1, 9))
def test_codes_are_a_string_of_bits(bits):
    generator = torch.Generator().manual_seed(bits)
    codes = torch.randint(2**bits, (3, 75), generator=generator, dtype=torch.uint8)
    words = pack_codes(codes, bits)
    assert words.shape == (3, 3 * bits)
    for row, string in zip(codes.tolist(), words.numpy(), strict=True):
        expected = sum(code << place * bits for place, code in enumerate(row))
        assert int.from_bytes(string.tobytes(), "little") == expected
    assert unpack_codes(words, bits)[:, :75].equal(codes)


def test_a_weight_is_its_code_times_its_scales_less_its_offsets():
    words = pack_codes(torch.arange(40, dtype=torch.uint8)[None], 6)
    scales = Factor(torch.tensor([[1.0, 2, 3]]), 16), Factor(torch.tensor([[10.0, 100]]), 32)
    order = Order(torch.arange(40).flip(0).int()[None], torch.zeros(1).int())
    weights = PackedWeights(Encoding(6), 40, words, scales, (Factor(torch.ones(1, 1), 64),), order)
    expected = [code * (10, 20, 300)[code // 16] - 1 for code in reversed(range(40))]
    assert weights.dequantize().tolist() == [expected]
    with pytest.raises(ValueError, match="do not fit"):
        PackedWeights(Encoding(6), 40, words, (Factor(torch.ones(1, 1), 32),))


# Each is a function of two tensors [3, 6, 320], and whether its result is still packed.
OPERATIONS = {
    "a transposed copy": (lambda x, _: x.mT.contiguous(), True),
    "a rank's rows": (lambda x, _: x[1:, ::2].clone(), True),
    "a rank's columns": (lambda x, _: x[..., 160:].clone(), True),
    "columns that end within a block": (lambda x, _: x[..., 64:100].clone(), True),
    "columns that begin within a block": (lambda x, _: x[..., 80:].clone(), False),
    "a stack": (lambda x, y: torch.stack([x[0], y[2]]), True),
    "a stack of transposed ones": (lambda x, y: torch.stack([x[0].T, y[2].T], dim=-1), True),
    "joined rows": (lambda x, y: torch.cat([x, y[:, 1:3]], dim=1), True),
    "joined columns": (lambda x, y: torch.cat([x, y], dim=-1), False),
    "two layouts": (lambda x, _: torch.cat([x[0], random_tensor("Q8_0", 2, 320)]), False),
    "interleaved rows": (lambda x, _: x.transpose(0, 1).reshape(18, 320), True),
    "a transposed reshape": (lambda x, _: x.mT.reshape(960, 6), False),
    "a flat part": (lambda x, _: x.flatten()[300:999] + 0, False),
    "one column": (lambda x, _: x[:, :, 7] + 0, False),
    "an embedding": (lambda x, _: torch.embedding(x[1], IDS.abs()), False),
    "chosen experts": (lambda x, _: x.mT[IDS], False),
    "selected rows": (lambda x, _: x[0].index_select(0, IDS[0]), False),
    "16 bits": (lambda x, _: x.half(), False),
    "a parameter": (lambda x, _: torch.nn.Parameter(x.to("cpu", copy=True)).detach(), True),
}


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize(("layout", "orders"), [("Q2_K", 0), ("NVFP4", 0), ("AWQ", 3)])
def test_operations_give_the_values_of_plain_tensors(name, layout, orders):
    operation, stays_packed = OPERATIONS[name]
    pair = [random_tensor(layout, 3, 6, 320, orders=orders, seed=seed) for seed in (1, 2)]
    result = operation(*pair)
    assert plain(result).equal(plain(operation(*map(plain, pair))))
    assert isinstance(result, PackedTensor) == (stays_packed and not (orders and "columns" in name))


def test_a_copy_of_a_part_does_not_hold_the_whole():
    whole = random_tensor("Q4_0", 8, 64)
    assert whole[2:4].clone().weights.words.untyped_storage().nbytes() == 2 * 64 // 2


def test_packed_weights_cannot_be_changed():
    with pytest.raises(TypeError, match="changes a quantised weight"):
        random_tensor("Q4_0", 8, 64).mul_(2)
