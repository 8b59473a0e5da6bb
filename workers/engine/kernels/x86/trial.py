"""Decides whether this machine uses the native kernels. Importing it does not import numba."""

import logging
import os
import platform
import sys
import time
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

NEEDED_FEATURES = frozenset({"+avx2", "+fma", "+f16c"})
# Somewhat slower products still win, with the attention and the 16-bit weights that come along.
_LEAST_SPEED_UP = 0.75


@cache
def native_kernels_pay() -> bool:
    if os.environ.get("LOGPROBE_NATIVE_KERNELS") == "0":
        return False
    if sys.platform != "linux" or platform.machine() != "x86_64":
        return False
    try:
        from workers.engine.kernels.x86.simd import FEATURES

        return NEEDED_FEATURES <= FEATURES and _speed_up() > _LEAST_SPEED_UP
    except Exception as error:
        logger.warning("The native CPU kernels are not used: %s", " ".join(str(error).split()))
        return False


@torch.inference_mode()
def _speed_up() -> float:
    from workers.engine.kernels.x86.linear import NativeLinear
    from workers.engine.kernels.x86.summary import summarise

    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(1001, 512, generator=generator).bfloat16().float()
    inputs = torch.randn(127, 512, generator=generator) / 8
    layer, expected = NativeLinear(weight, None), inputs @ weight.T
    torch.testing.assert_close(layer(inputs), expected, rtol=0, atol=1e-4)
    rows, best, _ = summarise(expected, 5)
    torch.testing.assert_close(rows.normalise(best), expected.log_softmax(-1).topk(5).values)
    # Taking turns, and the best of many, keeps a busy machine from deciding the matter.
    rounds = [
        (_seconds(lambda: inputs @ weight.T), _seconds(lambda: layer(inputs))) for _ in range(30)
    ]
    stock, own = map(min, zip(*rounds, strict=True))
    return float(stock / own)


def _seconds(operation: Callable[[], Tensor]) -> float:
    began = time.perf_counter()
    operation()
    return time.perf_counter() - began
