"""The Triton kernel without a GPU: its numbers under the interpreter, and that it compiles."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from workers.engine.kernels.reference.attention import AttentionRule

triton = pytest.importorskip("triton")

SMALLEST_SHARED_MEMORY = 99 << 10  # per block, on sm_86 and sm_89
POINTERS = {torch.float32: "*fp32", torch.float16: "*fp16", torch.bfloat16: "*bf16"}


def test_the_kernel_matches_the_reference():
    cases = Path(__file__).with_name("kernel_cases.py")
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", cases],
        env=os.environ | {"TRITON_INTERPRET": str(int(not torch.cuda.is_available()))},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("dtype", "dim", "softcap", "longest"),
    [
        (torch.bfloat16, 128, None, 512),
        (torch.bfloat16, 256, 50.0, 512),
        (torch.float16, 80, None, 1),
        (torch.float32, 64, None, 512),
    ],
    ids=str,
)
def test_it_compiles_ahead_of_time(monkeypatch, tmp_path, capability, dtype, dim, softcap, longest):
    from triton.backends.compiler import GPUTarget

    from workers.engine.kernels.cuda.attention import kernel_constants
    from workers.engine.kernels.cuda.attention_kernels import attend

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    queries, pool = torch.empty(1, 32, dim, dtype=dtype), torch.empty(1, 8, dim, dtype=dtype)
    constants = kernel_constants(queries, pool, pool, AttentionRule(1, None, softcap), longest)
    options = {name: constants.pop(name) for name in ("num_warps", "num_stages")}
    types = [*[POINTERS[dtype]] * 4, "*i32", "*i32", "fp32", "fp32", "i32"]
    signature = dict(zip(attend.arg_names, types + ["constexpr"] * len(constants), strict=True))
    aligned = {(place,): [["tt.divisibility", 16]] for place in range(6)}  # as torch allocates
    source = triton.compiler.ASTSource(attend, signature, constants, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    assert compiled.asm["cubin"].startswith(b"\x7fELF")
    assert f".target sm_{capability}" in compiled.asm["ptx"]
    assert ("mma" in compiled.asm["ptx"]) == (dtype != torch.float32)  # tensor cores, but no TF32
    assert compiled.metadata.shared <= SMALLEST_SHARED_MEMORY
