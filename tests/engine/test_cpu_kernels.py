"""The CPU's fast paths, forced on whatever the start-up measurement would say."""

import numpy as np
import pytest
import torch

from tests.support.bench import Bench, assert_reports_match, job
from tests.support.models import tiny_model
from workers.engine import attention, onednn
from workers.engine.compact_linear import CompactLinear
from workers.engine.fused_llama import FusedLlamaLayer
from workers.engine.selection import build_runner

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


def random_weight():
    generator = torch.Generator().manual_seed(0)
    magnitudes = 10 ** torch.linspace(-7, 1, 40)[:, None]
    return (1 + torch.rand(40, 24, generator=generator)) * magnitudes


@pytest.mark.skipif(torch.backends.quantized.engine != "x86", reason="needs FBGEMM")
@pytest.mark.parametrize("saved_as", [torch.bfloat16, torch.float16])
def test_compact_weights_and_inputs_keep_every_bit(saved_as):
    weight = random_weight().to(saved_as).float()
    inputs = torch.eye(24) * (1 + 2**-12)  # not representable in half precision
    assert torch.equal(CompactLinear.if_lossless(weight, None)(inputs), inputs @ weight.T)


def test_weights_that_would_lose_a_bit_stay_in_float32():
    weight = random_weight().bfloat16().float()
    for lossy in (1 + 2**-20, 1e-30):
        weight[0, 0] = lossy
        assert CompactLinear.if_lossless(weight, None) is None


@pytest.mark.parametrize("kind", ["llama", "gpt_neox"])
@pytest.mark.parametrize("speed_up", [0, 3], ids=["stock", "oneDNN"])
def test_either_choice_of_kernels_is_exact(monkeypatch, kind, speed_up):
    def model():
        made = tiny_model(kind)
        for parameter in made.parameters():  # gains and biases start out as ones and zeros
            parameter.data = (parameter + 0.1 * torch.randn_like(parameter)).bfloat16().float()
        return made

    monkeypatch.setattr(onednn, "speed_up", lambda: speed_up)
    monkeypatch.setattr(attention, "_ONEDNN_PAIRS", 500)
    served = model()
    bench = Bench(build_runner(served, 256))
    is_fused = any(isinstance(module, FusedLlamaLayer) for module in served.modules())
    assert is_fused == (kind == "llama" and speed_up > 0)
    long, short = np.random.default_rng(0).integers(3, 512, (2, 230)).tolist()
    echo = job(long, long[:100] + short[:9], short[:5], max_tokens=4, top_k=3)
    assert_reports_match(bench.run(echo), echo, model())
