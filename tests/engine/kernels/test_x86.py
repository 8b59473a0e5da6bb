"""The native CPU kernels."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from logprobe_workers.engine.kernels.program import AttentionRule, Matrix
from logprobe_workers.engine.startup.hardware import cpu, find_hardware
from logprobe_workers.engine.startup.parts import with_parts
from logprobe_workers.messages.options import ModelOptions
from tests.support.attention import assert_images_attend_both_ways, attention_error, segment
from tests.support.programs import (
    assert_experts_are_sound,
    assert_linear_layer_is_sound,
    linear_layer,
    normal,
    traced,
)

numba = pytest.importorskip("numba")

from logprobe_workers.engine.kernels.x86 import (  # noqa: E402
    compiling,
    disk_cache,
    functions,
    laying_out,
    panels,
    simd,
)
from logprobe_workers.engine.kernels.x86.executor import NativeExecutor  # noqa: E402

pytestmark = pytest.mark.skipif(not cpu().parts, reason="needs AVX2")

NATIVE = with_parts(cpu().backend, cpu().parts)


@pytest.mark.parametrize("saved_as", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_weights_and_inputs_keep_every_bit(saved_as):
    weight = (normal(41, 23) * 10 ** torch.linspace(-9, 1, 41)[:, None]).to(saved_as)
    inputs = torch.eye(23) * (1 + 2**-12)  # not representable in half precision
    assert panels.pack_panels(weight[None]).dtype == saved_as
    assert linear_layer(NativeExecutor(), weight)(inputs).equal(inputs @ weight.float().T)
    table = traced(NativeExecutor(), lambda ids: weight[ids.view(1)], torch.int64, 1)
    assert table(torch.tensor([-1, 0, 33, 99, -99])).equal(weight[[40, 0, 33, 40, 0]].float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_only_weights_that_nothing_else_holds_are_laid_out_in_place(dtype, monkeypatch):
    monkeypatch.setattr(laying_out, "_IN_PLACE_FROM_BYTES", 0)
    weight = normal(11 * simd.LANES, 64).to(dtype)
    expected, before = panels.pack_panels(weight[None]), weight.clone()
    assert laying_out.lay_out(Matrix(weight[None])).equal(expected)
    assert weight.equal(before)
    matrix, address = Matrix(weight[None]), weight.data_ptr()
    del weight
    assert (laid_out := laying_out.lay_out(matrix)).equal(expected)
    assert laid_out.data_ptr() == address


@pytest.mark.parametrize(("width", "depth"), [(1, 2), (33, 7), (64, 192), (517, 401)])
def test_products_of_any_shape_and_rows_that_ignore_their_company(x86, width, depth):
    weight = (normal(width, depth) / depth**0.5).bfloat16()
    assert_linear_layer_is_sound(x86.executor.NativeExecutor(), weight, 1e-5)


def test_rows_go_to_their_experts_and_those_without_one_give_zeros(x86):
    assert_experts_are_sound(x86.executor.NativeExecutor(), 1e-5)


@pytest.mark.parametrize(
    ("function", "low", "high"),
    [
        *((function, -30, 30) for function in (torch.exp, torch.sigmoid, nn.functional.softplus)),
        *((function, -6, 6) for function in (torch.tanh, torch.erf)),
        *((function, -2e5, 2e5) for function in (torch.sin, torch.cos)),
        *((function, 1e-9, 40) for function in (torch.log, torch.sqrt)),
    ],
)
def test_functions_are_good_to_a_few_last_bits(function, low, high):
    inputs = torch.linspace(low, high, 1001 * 64).view(64, -1)
    inputs[0, :2] = torch.tensor([torch.nan, 1e-20])
    actual = traced(NativeExecutor(), function, torch.float32, 1001)(inputs)
    expected = function(inputs.double())
    torch.testing.assert_close(actual.double(), expected, rtol=3e-7, atol=0, equal_nan=True)


def test_exp_is_as_good_as_float32():
    @numba.njit
    def in_place(values):
        for at in range(0, len(values), simd.LANES):
            pointer = simd.offset(simd.address(values), at)
            simd.store(pointer, functions.exp(simd.load(pointer)))

    inputs = np.linspace(-87, 0, 1 << 20, dtype=np.float32)
    in_place(outputs := inputs.copy())
    errors = outputs / np.exp(inputs.astype(np.float64)) - 1
    assert np.abs(errors).max() < np.finfo(np.float32).eps
    assert abs(errors.mean()) < 5e-9
    in_place(special := np.resize(np.float32([0, -88, -1e30, -np.inf, np.nan]), 64))
    np.testing.assert_array_equal(special[:5], [1, 0, 0, 0, np.nan])


@pytest.mark.parametrize("window", [None, 1, 4, 64, 100])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "value_dim"),
    [(2, 2, 64, 64), (9, 3, 80, 80), (35, 1, 6, 4), (2, 1, 256, 128), (2, 2, 6, 6)],
)
@pytest.mark.parametrize("has_sinks", [False, True])
def test_attention_matches_float64(x86, heads, kv_heads, dim, value_dim, window, has_sinks):
    segments = [
        segment(150, (0, 200)),
        segment(3, (0, 127), (200, 203)),
        segment(1, (0, 64), (210, 211)),
        segment(17, (220, 237)),
        segment(1, (240, 241)),
    ]
    rule = AttentionRule(2 * dim**-0.5, window)
    shape = heads, kv_heads, dim, value_dim
    backend = replace(NATIVE, attention=x86.attention.NativeAttention)
    assert attention_error(backend, segments, shape, rule, has_sinks=has_sinks) <= 2e-5


@pytest.mark.parametrize("window", [None, 7, 150])
def test_an_image_attends_both_ways(x86, window):
    backend = replace(NATIVE, attention=x86.attention.NativeAttention)
    assert_images_attend_both_ways(backend, window, 2e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 6e-2), (torch.float16, 1e-2)])
def test_attention_on_16_bit_pools_with_a_soft_cap(dtype, tolerance):
    segments, rule = [segment(150, (0, 200)), segment(1, (240, 241))], AttentionRule(0.3, 70, 2.0)
    assert attention_error(NATIVE, segments, (6, 2, 28, 20), rule) <= 2e-5
    assert attention_error(NATIVE, segments, (6, 2, 28, 20), rule, dtype) <= tolerance


@pytest.fixture(scope="module")
def note_threads():
    """A kernel that notes which thread got each row, and raises on the thread that it is told."""

    def noting(rows, failing):
        for row in compiling.thread_rows(len(rows)):
            rows[row] = compiling.thread_id()
        if compiling.thread_id() == failing:
            raise ValueError

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(disk_cache, "_FOLDER", None)  # its key knows nothing of this file
        patch.setitem(globals(), "noting", kernel := compiling.parallel(noting))
        yield kernel


@pytest.mark.parametrize(
    ("threads", "expected"), [(1, [0] * 5), (2, [0, 0, 1, 1, 1]), (7, [1, 2, 4, 5, 6])]
)
def test_a_kernel_runs_on_the_threads_that_it_is_given(note_threads, threads, expected):
    before = torch.get_num_threads()
    note_threads(threads, rows := np.full(5, -1), -1)
    assert rows.tolist() == expected
    assert torch.get_num_threads() == before


@pytest.mark.parametrize("failing", [0, 1])
def test_an_error_on_any_thread_reaches_the_caller(note_threads, failing):
    with pytest.raises(RuntimeError, match="kernel failed"):
        note_threads(2, np.full(5, -1), failing)


def test_the_choice_depends_on_the_switches_alone():
    def parts(**options):
        found = find_hardware(ModelOptions(device="cpu", **options)).without("amx")
        return [part.name for part in found.parts]

    assert parts() == ["attention", "joined-projections", "native-layers", "head", "sampler"]
    assert parts(dtype="bfloat16") == parts(tensor_parallel_size=2) == parts()
    assert parts(without=["head", "graphs"]) == [name for name in parts() if name != "head"]


def test_compiled_kernels_are_kept_outside_the_package(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert disk_cache._writable_folder().parent == tmp_path / "logprobe"
