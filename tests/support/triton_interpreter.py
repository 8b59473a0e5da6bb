"""Runs Triton kernels in Triton's interpreter, inside a process that also compiles them."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from logprobe_workers.engine.startup.hardware import gpu
from tests.support.fake_gpu import fake_gpu
from tests.support.triton_replay import replay_operations

ON_GPU = torch.cuda.is_available()
HARDWARE = gpu() if ON_GPU else fake_gpu()


@pytest.fixture(scope="module", autouse=True)
def interpreter_without_gpu():
    """A module that imports it runs its kernels on a GPU, or else in the interpreter."""
    with nullcontext() if ON_GPU else interpreting():
        yield


@contextmanager
def interpreting():
    """As `TRITON_INTERPRET=1`, which would have to be set before Triton's import, but faster."""
    interpreted = cache(interpreter.InterpretedFunction)

    def launch(kernel, *arguments, **keywords):
        return interpreted(kernel.fn).run(*arguments, **keywords)

    def call(kernel, *arguments, **keywords):
        return interpreted(kernel.fn).rewrite()(*arguments, **keywords)

    # The interpreter would patch the language again for each call of a function. These two
    # functions' modules see it as `triton.language` and as `triton.language.core`.
    scopes = [interpreter._patch_lang(function) for function in (launch, tl.standard.cdiv.fn)]
    builder = interpreter.interpreter_builder
    try:
        # Masked lanes compute on zeros.
        with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
            patch.setattr(interpreter, "_patch_lang", lambda _: interpreter._LangPatchScope())
            # Outside its debug mode it computes the conditions for overflow and then drops them.
            patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
            _remember_types(patch)
            _imitate_hardware(patch, builder)
            replay_operations(patch)
            patch.setattr(triton.JITFunction, "run", launch)
            patch.setattr(triton.JITFunction, "__call__", call)
            yield
    finally:
        for scope in reversed(scopes):
            scope.restore()


def _imitate_hardware(patch, builder):
    """numpy's float32 products follow the shapes, and the interpreter truncates to bfloat16."""
    cast = builder.cast_impl

    def dot(left, right, start, precision, *_):
        if left.dtype.scalar == tl.float32 and precision.name == "IEEE":  # one fma after another
            total = start.data
            for column, row in zip(left.data.T, right.data, strict=True):
                total = (np.outer(column.astype(np.float64), row) + total).astype(np.float32)
            return interpreter.TensorHandle(total, tl.float32)
        # As a tensor core, it adds exact products 16 at a time, and truncates each sum.
        if left.dtype.scalar == tl.float32:  # three products of TF32 carry 21 bits
            assert precision.name == "TF32x3"
            left, right = (
                interpreter.TensorHandle((x.data.view(np.int32) + 4 & -8).view(np.float32), x.dtype)
                for x in (left, right)
            )
        else:
            assert left.dtype.scalar == right.dtype.scalar == tl.float16
        a, b, total = left.data.astype(np.float64), right.data.astype(np.float64), start.data
        for first in range(0, len(b), 16):
            total = a[:, first : first + 16] @ b[first : first + 16] + total
            total.view(np.int64)[:] &= -1 << 29
        return interpreter.TensorHandle(total.astype(np.float32), tl.float32)

    def fma(x, y, z):
        total = x.data.astype(np.float64) * y.data + z.data
        return interpreter.TensorHandle(total.astype(z.data.dtype), z.dtype.scalar)

    def convert(source, kind):
        if source.dtype.scalar == tl.bfloat16:
            wide = (source.data.astype(np.uint32) << 16).view(np.float32)
            source = interpreter.TensorHandle(wide, tl.float32)
        if kind.scalar != tl.bfloat16:
            return cast(source, kind)
        rounded = torch.tensor(source.data).bfloat16().view(torch.uint16)
        return interpreter.TensorHandle(rounded.numpy(), tl.bfloat16)

    for name, function in [("create_dot", dot), ("create_fma", fma), ("cast_impl", convert)]:
        patch.setattr(builder, name, function)


def _remember_types(patch):
    """Every operation would work out its result's type and shape anew, at a third of its cost."""
    known, np_dtype = {}, interpreter._get_np_dtype
    init_tensor, init_block = tl.tensor.__init__, tl.block_type.__init__

    def once(key, compute):
        if key not in known:
            known[key] = compute()
        return known[key]

    def tensor(self, handle, kind):
        fields = once(kind.name, lambda: init_tensor(self, None, kind) or dict(vars(self)))
        vars(self).update(fields, handle=handle)

    def block(self, element, shape):
        key = element.name, *map(int, shape)
        vars(self).update(once(key, lambda: init_block(self, element, shape) or dict(vars(self))))

    patch.setattr(tl.tensor, "__init__", tensor)
    patch.setattr(tl.block_type, "__init__", block)
    patch.setattr(interpreter, "_get_np_dtype", lambda x: once((x.name,), lambda: np_dtype(x)))
