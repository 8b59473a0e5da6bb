"""Compiles Triton kernels ahead of time, for GPUs that are not there."""

import torch
import triton
from triton.backends.compiler import GPUTarget

SHARED_MEMORY = {80: 99 << 10, 90: 227 << 10}  # per block; sm_86 and sm_89 have the least
TYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
TYPES |= {torch.int32: "i32", torch.int64: "i64", torch.float64: "fp64", int: "i32", float: "fp32"}


def compiled(kernel, arguments, capability):
    """Specialised as a real launch with these arguments would be."""
    options = {name: value for name, value in arguments.items() if name not in kernel.arg_names}
    signature, constants, aligned = {}, {}, {}
    for parameter in kernel.params:
        name, value = parameter.name, arguments[parameter.name]
        is_one = type(value) is int and value == 1 and not parameter.do_not_specialize
        if parameter.is_constexpr or value is None or is_one:
            signature[name], constants[name] = "constexpr", value
            continue
        is_pointer = isinstance(value, torch.Tensor)
        signature[name] = f"*{TYPES[value.dtype]}" if is_pointer else TYPES[type(value)]
        is_aligned = is_pointer or (type(value) is int and value % 16 == 0)
        if is_aligned and not parameter.do_not_specialize:
            aligned[parameter.num,] = [["tt.divisibility", 16]]
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    result = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    assert result.asm["cubin"].startswith(b"\x7fELF")
    assert f".target sm_{capability}" in result.asm["ptx"]
    assert result.metadata.shared <= SHARED_MEMORY[capability]
    return result
