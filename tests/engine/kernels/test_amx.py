"""The linear layer on AMX: emulated on any CPU, and on the tiles where the CPU has them."""

import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch

from logprobe_workers.engine.startup import hardware
from logprobe_workers.engine.startup.selection import build_runner
from tests.support.bench import Bench, assert_reports_match, job
from tests.support.families import WINDOW
from tests.support.programs import (
    assert_experts_are_sound,
    assert_linear_layer_is_sound,
    linear_layer,
    normal,
)
from tests.support.same_bits import Trial, awkward_model

pytestmark = pytest.mark.skipif(not hardware.cpu().parts, reason="needs AVX2")

HAS_TILES = any(part.name == "amx" for part in hardware.cpu().parts)
UNITS = ["emulated", "tiles"][: 1 + HAS_TILES]
# LLVM compiles for a CPU that is not there, and nothing runs.
ASSEMBLY = """
import os
os.environ["NUMBA_CPU_FEATURES"] = "+avx512f,+avx512bw,+avx512vl,+fma,+f16c,+amx-tile,+amx-bf16"
import numba
from logprobe_workers.engine.kernels.x86 import tile_unit

@numba.njit("void(int64)")
def use(address):
    tile_unit.configure()
    tile_unit.zero(None, 0)
    tile_unit.load(None, 6, address, 64)
    tile_unit.add_product(None, 0, 6, 4)
    tile_unit.store(None, 0, address, 128)
    tile_unit.release()

print(use.inspect_asm(use.signatures[0]))
"""


@pytest.fixture(params=UNITS)
def executor(request, wide_x86):
    return partial(wide_x86.amx.AmxExecutor, is_emulated=request.param == "emulated")


def with_tiles(executor):
    """This CPU's parts, with that executor as the part `amx`. The CPU's own attention suits either
    width of vector, since it hands the executor only addresses."""
    usual = hardware.cpu().without("amx")
    part = replace(hardware.amx_part(), changes=lambda: {"executor": executor})
    return replace(usual, parts=(*usual.parts, part))


def test_three_pieces_keep_every_bit_of_the_inputs(executor):
    inputs = normal(70, 37) * 10 ** torch.linspace(-20, 20, 70)[:, None]
    layer = linear_layer(executor(), torch.eye(37).bfloat16())
    assert layer(inputs).equal(inputs)
    assert layer(inputs, precision=torch.bfloat16).equal(inputs.bfloat16().float())


@pytest.mark.parametrize(("width", "depth"), [(1, 2), (33, 70), (101, 192)])
def test_products_of_any_shape_and_rows_that_ignore_their_company(executor, width, depth):
    assert_linear_layer_is_sound(executor(), (normal(width, depth) / depth**0.5).bfloat16(), 2e-6)


def test_experts(executor):
    assert_experts_are_sound(executor(), 2e-6)


def test_a_whole_model_is_exact_and_has_the_same_bits(executor):
    runner = build_runner(awkward_model("qwen3_moe"), WINDOW, with_tiles(executor))
    assert runner.reason.endswith("amx)")
    echo = job(range(300, 340), top_k=2)
    assert_reports_match(Bench(runner).run(echo), echo, awkward_model("qwen3_moe"))
    Trial(runner, 0, length=24).run(["batched", "echoed"])


def test_where_linux_refuses_the_tiles_avx_512_serves(wide_x86, monkeypatch):
    monkeypatch.setattr(wide_x86.tile_unit, "_TILE_DATA", 63)  # there is no such state
    runner = build_runner(awkward_model("llama"), WINDOW, with_tiles(wide_x86.amx.AmxExecutor))
    assert "; amx failed: OSError: Linux refuses the tile registers" in runner.reason
    assert runner.varies_because is None


def test_too_few_pieces_fail_the_start_up_check(wide_x86):
    class Rounding(wide_x86.amx.AmxExecutor):
        def linear_kernel(self, dtype):
            kernel = super().linear_kernel(dtype)
            return lambda _: kernel(torch.float16)

    runner = build_runner(awkward_model("llama"), WINDOW, with_tiles(partial(Rounding, True)))
    assert runner.reason.endswith("; amx failed: its products differ from float64's")


def test_the_instructions_compile():
    result = subprocess.run([sys.executable, "-c", ASSEMBLY], capture_output=True, text=True)
    code = " ".join(result.stdout.split())
    assert "tdpbf16ps %tmm4, %tmm6, %tmm0" in code, result.stderr
    for name in ("ldtilecfg", "tilezero %tmm0", "tileloadd", "tilestored %tmm0", "tilerelease"):
        assert name in code
