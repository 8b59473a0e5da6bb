"""The native CPU kernels for packed weights."""

import ctypes

import pytest
import torch

from logprobe_workers.checkpoints.packing.tensor import plain
from logprobe_workers.engine.runners.stored_weights import StoredWeight
from logprobe_workers.engine.startup.hardware import cpu
from tests.support.packed import LAYOUTS, random_tensor
from tests.support.programs import (
    assert_linear_layer_is_sound,
    linear_layer,
    new_tracer,
    normal,
    traced,
)

pytest.importorskip("numba")

from logprobe_workers.engine.kernels.x86.executor import NativeExecutor

pytestmark = pytest.mark.skipif(not cpu().parts, reason="needs AVX2")


def looked_up(weights):
    table = StoredWeight(weights)
    look_up = traced(NativeExecutor(), lambda ids: table[ids.view(1)], torch.int64, 1)
    return look_up(torch.arange(len(weights)))


@pytest.mark.parametrize(
    ("name", "width", "depth"),
    [
        *((name, 45, 616) for name in LAYOUTS),
        *(("Q2_K", *shape) for shape in [(1, 2), (33, 16), (64, 192), (7, 384), (70, 401)]),
    ],
)
def test_the_bits_are_those_of_float32_weights(name, width, depth):
    weights, bias, inputs = random_tensor(name, width, depth), normal(width), normal(115, depth)
    expected = linear_layer(NativeExecutor(), plain(weights), bias)(inputs)
    layer = linear_layer(NativeExecutor(), weights, bias)
    for rows in (1, 2, 7, 115):
        assert layer(inputs[-rows:]).equal(expected[-rows:])
    assert looked_up(weights).equal(plain(weights))


@pytest.mark.parametrize("name", ["Q3_K", "Q5_1", "MXFP4", "FP8"])
def test_both_widths_of_vectors_unpack(x86, name):
    weights = random_tensor(name, 1, x86.simd.LANES, 288)
    panels, unpacked = x86.packed_linear.pack_panels(weights), torch.empty(256, x86.simd.LANES)
    address = x86.unpacking.functions_for(LAYOUTS[name]).unpack
    unpack = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)(address)
    unpack(panels.data_ptr(), 288, 32, 256, unpacked.data_ptr())
    assert unpacked.equal(plain(weights)[0, :, 32:].T)


def test_columns_in_another_order():
    weights = random_tensor("AWQ", 70, 401, orders=1)
    assert_linear_layer_is_sound(NativeExecutor(), weights, 1e-5)
    assert looked_up(weights).equal(plain(weights))


def test_each_expert_has_its_own_order():
    weights, inputs = random_tensor("AWQ", 4, 45, 200, orders=4), normal(60, 2, 200)
    chosen, tracer = torch.tensor([[0, 3], [2, 0], [3, 1]]).repeat(20, 1), new_tracer()

    def experts(rows, groups):
        return tracer.linear(rows.view(2, 200), weights, None, groups)

    layer = traced(NativeExecutor(), experts, torch.float32, 400, 2, tracer=tracer)
    together, expected = layer(inputs, chosen), plain(weights)[chosen] @ inputs[..., None]
    torch.testing.assert_close(together, expected.flatten(1), rtol=0, atol=1e-5)
    assert layer(inputs[1:2], chosen[1:2]).equal(together[1:2])
