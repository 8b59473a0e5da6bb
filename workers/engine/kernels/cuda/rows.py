"""Compiles and launches the kernels that `row_source` writes."""

import linecache
import re
from collections.abc import Callable, Set
from functools import cache
from hashlib import sha256
from typing import Any

import torch
import triton
from torch import Tensor

from logprobe_workers.engine.kernels.adapter_tables import Sites
from logprobe_workers.engine.kernels.cuda import math_kernels
from logprobe_workers.engine.kernels.cuda.row_source import Cut, write_source
from logprobe_workers.engine.kernels.program import Buffer, Node


class RowKernel:
    def __init__(self, nodes: list[Node], private: Set[Buffer], sites: Sites) -> None:
        """`private` are the buffers that no other stage uses."""
        self._source = write_source(nodes, private)
        self._kernel = _kernel_of(self._source.text)
        self._words = list(map(sites.word_of, self._source.parameters))
        self._halves = {node.output.buffer for node in nodes if isinstance(node, Cut)}

    def __call__(
        self, tensor_of: Callable[[Buffer], Tensor], tokens: int, pieces: int, tables: Tensor | None
    ) -> None:
        """`tables` are the tokens' adapters', if the step has any."""
        tensors: list[Any] = [
            tensor_of(buffer).view(torch.float16) if buffer in self._halves else tensor_of(buffer)
            for buffer in self._source.buffers
        ]
        if self._words and tables is None:  # then any of their type will do
            tensors += [tensors[0].new_empty(1, dtype=torch.int64), *[-1] * len(self._words)]
        elif self._words:
            tensors += [tables, *self._words]
        # Without fusion, a value has the same bits wherever it is computed again.
        self._kernel[(tokens,)](
            *tensors, pieces, num_warps=self._source.warps, enable_fp_fusion=False
        )


@cache
def _kernel_of(text: str) -> Any:
    # Triton reads a function's source through `inspect`, which finds it in `linecache`.
    name = f"<rows {sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    namespace = dict(vars(math_kernels))
    exec(compile(text, name, "exec"), namespace)
    return triton.jit(
        namespace["rows"], do_not_specialize=sorted(set(re.findall(r"word_of_\w+", text)))
    )
