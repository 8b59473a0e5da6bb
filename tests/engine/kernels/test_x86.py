"""The native CPU kernels, whatever the start-up measurement would say of them."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.support.bench import Bench, assert_reports_match, job
from tests.support.models import tiny_model
from tests.support.server import ROOT
from workers.engine.head import head
from workers.engine.kernels.reference.attention import AttentionRule, ReferenceAttention
from workers.engine.kernels.x86 import trial
from workers.engine.scheduling.step import Segment
from workers.engine.startup import selection

numba = pytest.importorskip("numba")
pytest.importorskip("numba.np.ufunc.omppool", exc_type=ImportError)  # needs libgomp

from workers.engine.kernels.x86 import functions, simd  # noqa: E402
from workers.engine.kernels.x86.attention import NativeAttention  # noqa: E402
from workers.engine.kernels.x86.linear import NativeLinear  # noqa: E402
from workers.engine.kernels.x86.llama import FusedLlamaLayer  # noqa: E402
from workers.engine.kernels.x86.summary import summarise  # noqa: E402

pytestmark = pytest.mark.skipif(not trial.NEEDED_FEATURES <= simd.FEATURES, reason="needs AVX2")

CPU = torch.device("cpu")
SLOTS = np.random.default_rng(0).permutation(400)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("saved_as", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_weights_and_inputs_keep_every_bit(saved_as):
    weight = (normal(40, 24) * 10 ** torch.linspace(-9, 1, 40)[:, None]).to(saved_as).float()
    inputs = torch.eye(24) * (1 + 2**-12)  # not representable in half precision
    layer = NativeLinear(weight, None)
    assert layer._panels.itemsize == saved_as.itemsize
    assert torch.equal(layer(inputs), inputs @ weight.T)


@pytest.mark.parametrize(("width", "depth"), [(1, 1), (33, 7), (64, 192), (517, 400)])
def test_products_of_any_shape_and_rows_that_ignore_their_company(width, depth):
    weight, bias, inputs = normal(width, depth) / depth**0.5, normal(width), normal(211, depth)
    layer = NativeLinear(weight, bias)
    together = layer(inputs)
    expected = inputs.double() @ weight.double().T + bias
    torch.testing.assert_close(together.double(), expected, rtol=0, atol=1e-5)
    for rows in (*range(18), 96, 97):
        assert torch.equal(layer(inputs[5 : 5 + rows]), together[5 : 5 + rows])


def test_operands_that_do_not_fit_never_reach_the_kernel():
    layer = NativeLinear(normal(32, 8), None)
    rows = normal(3, 8).numpy()
    for operands in ([rows[:, :7]], [rows.astype(np.float64)], [rows, normal(2, 32).numpy()]):
        with pytest.raises(ValueError, match="do not fit"):
            layer.product(*operands)


def test_exp_is_as_good_as_float32():
    @numba.njit
    def in_place(values):
        for at in range(0, len(values), simd.LANES):
            pointer = simd.ahead(simd.address(values), at)
            simd.store(pointer, functions.exp(simd.load(pointer)))

    inputs = np.linspace(-87, 0, 1 << 20, dtype=np.float32)
    in_place(outputs := inputs.copy())
    errors = outputs / np.exp(inputs.astype(np.float64)) - 1
    assert np.abs(errors).max() < np.finfo(np.float32).eps
    assert abs(errors.mean()) < 5e-9
    in_place(special := np.resize(np.float32([0, -88, -1e30, -np.inf, np.nan]), 64))
    np.testing.assert_array_equal(special[:5], [1, 0, 0, 0, np.nan])


def segment(new, *parts):
    slots = np.concatenate([SLOTS[start:end] for start, end in parts])
    return Segment(slots, slots, len(slots) - new)


@pytest.mark.parametrize("window", [None, 1, 4, 64, 100])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "value_dim"),
    [(2, 2, 64, 64), (9, 3, 80, 80), (35, 1, 6, 4), (2, 1, 256, 128), (2, 2, 6, 6)],
)
def test_attention_matches_float64(heads, kv_heads, dim, value_dim, window):
    segments = [
        segment(150, (0, 200)),
        segment(3, (0, 127), (200, 203)),
        segment(1, (0, 64), (210, 211)),
        segment(17, (220, 237)),
        segment(1, (240, 241)),
    ]
    queries = normal(heads, 172, dim).transpose(0, 1)
    keys, values = normal(400, kv_heads, dim), normal(400, kv_heads, value_dim).flip(0)
    unused = np.setdiff1d(SLOTS, np.concatenate([s.slots for s in segments]))
    keys[unused] = values[unused] = torch.nan  # reading one of these would show, even if masked
    rule = AttentionRule(2 * dim**-0.5, window)
    actual = NativeAttention(segments, CPU)(queries, keys, values, rule)
    doubles = queries.double(), keys.double(), values.double()
    expected = ReferenceAttention(segments, CPU)(*doubles, rule)
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("size", [5, 640, 50_257])
@pytest.mark.parametrize("count", [1, 20, 32, 256])
def test_summaries_equal_a_stable_sort_and_float64(size, count):
    logits = 3 * normal(6, size) - 100
    logits[1] = (logits[1] + 100).round()  # ties, with zeros of both signs
    logits[2, 3:] = -torch.inf
    logits[3, -1] = 99
    logits[4] = logits[4].sort().values
    rows, best, ids = summarise(logits, count)
    expected = logits.sort(descending=True, stable=True)
    assert torch.equal(ids, expected.indices[:, :count])
    assert torch.equal(best, expected.values[:, :count])
    log_sums = (logits.double() - expected.values[:, :1]).logsumexp(-1, keepdim=True)
    torch.testing.assert_close(rows.log_sums.double(), log_sums, rtol=0, atol=5e-7)


@pytest.mark.parametrize("place", [0, 50, 100])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_broken_logit_shows_in_the_normaliser(place, value):
    logits = normal(2, 101)
    logits[0, place] = value
    assert summarise(logits, 3)[0].log_sums.isfinite().ravel().tolist() == [False, True]


def shaken(kind):
    model, generator = tiny_model(kind), torch.Generator().manual_seed(0)
    for parameter in model.parameters():  # gains and biases start out as ones and zeros
        noise = 0.1 * torch.randn(parameter.shape, generator=generator)
        parameter.data = (parameter + noise).bfloat16().float()
    return model


def choose(monkeypatch, native):
    for module in (selection, head):
        monkeypatch.setattr(module, "native_kernels_pay", lambda: native)


LONG, SHORT = np.random.default_rng(0).integers(3, 512, (2, 230)).tolist()


@pytest.mark.parametrize("kind", ["llama", "gpt_neox", "gpt2"])
@pytest.mark.parametrize("native", [False, True], ids=["stock", "native"])
def test_either_choice_of_kernels_is_exact(monkeypatch, kind, native):
    choose(monkeypatch, native)
    served = shaken(kind)
    runner = selection.build_runner(served, 256)
    assert runner.attention is (NativeAttention if native else ReferenceAttention)
    is_fused = any(isinstance(module, FusedLlamaLayer) for module in served.modules())
    assert is_fused == (kind == "llama" and native)
    echo = job(LONG, LONG[:100] + SHORT[:9], SHORT[:5], max_tokens=4, top_k=3)
    assert_reports_match(Bench(runner).run(echo), echo, shaken(kind))


def test_the_kernels_keep_to_torchs_thread_count():
    code = (
        "import torch; torch.set_num_threads(1);"
        "from workers.engine.kernels.x86.linear import NativeLinear; import numba;"
        "NativeLinear(torch.ones(4, 4), None)(torch.ones(1, 4));"
        "print(torch.get_num_threads(), numba.get_num_threads())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["1", "1"]


def test_avx512s_wider_vectors_compute_the_same(tmp_path):
    """A copy of the kernels with that width, which LLVM splits into the registers that are here."""
    shutil.copytree(
        ROOT / "workers", tmp_path / "workers", ignore=shutil.ignore_patterns("__py*__")
    )
    source = tmp_path / "workers/engine/kernels/x86/simd.py"
    source.write_text(source.read_text().replace('"+avx512f" in FEATURES', "True"))
    code = f"""
import sys, pytest
from workers.engine.kernels.x86 import simd
assert simd.LANES == 32
sys.exit(pytest.main(["-q", "-k", "any_shape or float64", "-p", "no:cacheprovider", {__file__!r}]))
"""
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(("switch", "used"), [("", True), ("0", False)])
def test_the_trial_passes_unless_switched_off(monkeypatch, switch, used):
    monkeypatch.setattr(trial, "_LEAST_SPEED_UP", 0)
    monkeypatch.setenv("LOGPROBE_NATIVE_KERNELS", switch)
    assert trial.native_kernels_pay.__wrapped__() == used


def test_wrong_products_leave_the_stock_operations(monkeypatch, caplog):
    monkeypatch.setattr(NativeLinear, "forward", lambda _, inputs: torch.zeros(len(inputs), 1001))
    assert not trial.native_kernels_pay.__wrapped__()
    assert "native CPU kernels are not used: Tensor-likes are not close" in caplog.text
