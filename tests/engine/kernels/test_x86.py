"""The native CPU kernels."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from logprobe_workers.engine.kernels.program import AttentionRule
from logprobe_workers.engine.kernels.reference.attention import ReferenceAttention
from logprobe_workers.engine.startup.hardware import cpu, find_hardware
from logprobe_workers.engine.startup.parts import with_parts
from logprobe_workers.messages.options import ModelOptions
from tests.support.attention import attention_error, segment
from tests.support.bench import Bench, assert_reports_match, cpu_runner, job
from tests.support.families import family_model
from tests.support.models import tiny_model

numba = pytest.importorskip("numba")

from logprobe_workers.engine.kernels.x86 import compiling, disk_cache, functions, simd  # noqa: E402
from logprobe_workers.engine.kernels.x86.attention import NativeAttention  # noqa: E402
from logprobe_workers.engine.kernels.x86.linear import NativeLinear  # noqa: E402
from logprobe_workers.engine.kernels.x86.llama import FusedLlamaLayer  # noqa: E402

pytestmark = pytest.mark.skipif(not cpu().parts, reason="needs AVX2")

NATIVE = with_parts(cpu().backend, cpu().parts)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("saved_as", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_weights_and_inputs_keep_every_bit(x86, saved_as):
    weight = (normal(40, 24) * 10 ** torch.linspace(-9, 1, 40)[:, None]).to(saved_as).float()
    inputs = torch.eye(24) * (1 + 2**-12)  # not representable in half precision
    layer = x86.linear.NativeLinear(weight, None)
    assert layer._panels.itemsize == saved_as.itemsize
    assert torch.equal(layer(inputs), inputs @ weight.T)


@pytest.mark.parametrize(("width", "depth"), [(1, 1), (33, 7), (64, 192), (517, 400)])
def test_products_of_any_shape_and_rows_that_ignore_their_company(x86, width, depth):
    weight, bias, inputs = normal(width, depth) / depth**0.5, normal(width), normal(211, depth)
    layer = x86.linear.NativeLinear(weight, bias)
    together = layer(inputs)
    expected = inputs.double() @ weight.double().T + bias
    torch.testing.assert_close(together.double(), expected, rtol=0, atol=1e-5)
    for rows in (*range(18), 96, 97):
        assert torch.equal(layer(inputs[5 : 5 + rows]), together[5 : 5 + rows])


def test_operands_that_do_not_fit_never_reach_the_kernel():
    layer = NativeLinear(normal(32, 8), None)
    for inputs in (normal(3, 7), normal(3, 8).double()):
        with pytest.raises(ValueError, match="do not fit"):
            layer(inputs)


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


def shaken(name):
    model, generator = family_model(name), torch.Generator().manual_seed(0)
    for parameter in model.parameters():  # gains and biases start out as ones and zeros
        noise = 0.1 * torch.randn(parameter.shape, generator=generator)
        parameter.data = (parameter + noise).bfloat16().float()
    return model


LONG, SHORT = np.random.default_rng(0).integers(3, 512, (2, 230)).tolist()


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "gpt_neox", "gpt2"])
@pytest.mark.parametrize("native", [False, True], ids=["stock", "native"])
def test_either_choice_of_kernels_is_exact(kind, native):
    served = shaken(kind)
    runner = cpu_runner(served, native=native)
    assert runner.backend.attention is (NativeAttention if native else ReferenceAttention)
    assert runner.reason.endswith("(attention, native-layers, head, sampler)") == native
    is_fused = any(isinstance(module, FusedLlamaLayer) for module in served.modules())
    assert is_fused == (native and not kind.startswith("gpt"))
    echo = job(LONG, LONG[:100] + SHORT[:9], SHORT[:5], max_tokens=4, top_k=3)
    assert_reports_match(Bench(runner).run(echo), echo, shaken(kind))


@pytest.mark.parametrize("odd", [{"mlp_bias": True}, {"intermediate_size": 72}], ids=str)
def test_a_layer_that_the_fused_kernels_do_not_suit_keeps_its_own_code(odd):
    runner = cpu_runner(served := tiny_model(**odd))
    assert "native-layers, head" in runner.reason
    assert not any(isinstance(module, FusedLlamaLayer) for module in served.modules())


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


def test_the_choice_depends_on_the_switches_and_the_precision():
    def parts(**options):
        return [part.name for part in find_hardware(ModelOptions(device="cpu", **options)).parts]

    assert parts() == ["attention", "native-layers", "head", "sampler"]
    assert parts(without=["head", "graphs"]) == ["attention", "native-layers", "sampler"]
    assert parts(dtype="bfloat16") == parts(tensor_parallel_size=2) == []
    assert parts(without=["attention", "native-layers", "head", "sampler"]) == []


def test_wrong_products_leave_the_models_own_layers(monkeypatch):
    monkeypatch.setattr(NativeLinear, "forward", lambda _, inputs: torch.zeros(len(inputs), 101))
    runner = cpu_runner(tiny_model())
    assert runner.reason.endswith("; native-layers failed: its products differ from PyTorch's")
    echo = job(SHORT[:9], max_tokens=2, top_k=1)
    assert_reports_match(Bench(runner).run(echo), echo, tiny_model())


def test_compiled_kernels_are_kept_outside_the_package(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert disk_cache._writable_folder().parent == tmp_path / "logprobe"
