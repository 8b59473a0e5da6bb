"""The CUDA backend without a GPU: its kernels compile, and a launch never waits for the device."""

import re
from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from logprobe_workers.engine.kernels.interface import Layer
from logprobe_workers.engine.kernels.program import AttentionRule, Matrix
from logprobe_workers.engine.runners.stored_weights import StoredWeight
from logprobe_workers.engine.scheduling.scheduler import Limits
from logprobe_workers.engine.startup.hardware import cpu
from logprobe_workers.engine.startup.kernel_checks import attend
from logprobe_workers.engine.startup.selection import build_runner
from logprobe_workers.messages.jobs import Sampling, StopRules, Views
from tests.support.adapters import save_trained, stored_adapter
from tests.support.attention import segment
from tests.support.bench import Bench, job
from tests.support.drawing import NeverTwice
from tests.support.fake_gpu import staged
from tests.support.families import PACKED, RECURRENT, WINDOW, family_model
from tests.support.image_feeds import feed_of, language_model, tokens_of
from tests.support.packed import pack_model, random_tensor
from tests.support.seeing import picture, seeing_oracle

pytest.importorskip("triton")

from logprobe_workers.engine.kernels.cuda import linear
from logprobe_workers.engine.kernels.cuda.codes import lay_out
from logprobe_workers.engine.kernels.cuda.pieces import Pieces, pack
from tests.support.triton_compiler import compiled


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("dtype", "dim", "rule"),
    [
        (torch.bfloat16, 64, AttentionRule(1)),
        (torch.bfloat16, 128, AttentionRule(1)),
        (torch.float16, 256, AttentionRule(1, 4096, 50.0)),
        (torch.float32, 80, AttentionRule(1, 512)),
        (torch.float32, 128, AttentionRule(1)),
        (torch.float32, 256, AttentionRule(1, 512)),
        (torch.float32, 576, AttentionRule(1)),  # DeepSeek's latent
    ],
    ids=lambda value: str(value)[:14],
)
def test_every_tile_compiles_ahead_of_time(launches, on_meta, capability, dtype, dim, rule):
    pool = torch.empty(400, 8, dim, dtype=dtype, device="meta")
    for new in (1, 100):  # small tiles with split keys, and large tiles
        query, key = torch.empty(new, 32, dim, device="meta"), pool[:new].float()
        sinks = torch.empty(32, device="meta") if dim == 64 else None  # as in gpt-oss
        layer = Layer(pool, pool, 32, rule, sinks)
        attend(on_meta, on_meta.attention, layer, [segment(new, (0, 200))], query, key, key)
    names = [kernel.__name__ for kernel, _ in launches]
    assert names == ["write", "attend", "attend", "write", "attend"]
    codes = [compiled(*launch, capability).asm["ptx"] for launch in launches[1:]]
    assert ["mma" in code for code in codes] == [True, False, False, True]


class NoBlockingCopies(TorchFunctionMode):
    """Reading a value raises on `meta` anyway. On a GPU, sending one from plain memory waits."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        if isinstance(result, torch.Tensor) and result.is_meta:
            name = function.__name__
            assert name not in ("tensor", "as_tensor", "new_tensor")
            if name == "to" and arguments[0].is_cpu:
                assert (keywords or {}).get("non_blocking")
        if function.__name__.endswith("etitem__") and arguments[0].is_meta:
            for index in arguments[1] if isinstance(arguments[1], tuple) else arguments[1:2]:
                assert not isinstance(index, list | np.ndarray)
                assert not isinstance(index, torch.Tensor) or (
                    index.is_meta and index.dtype != torch.bool
                )
        return result


class Unfetched:
    def __init__(self, transfer):
        self.upload, self.downloads = transfer.upload, 0

    def download(self, tensors):
        assert all(tensor.is_meta for tensor in tensors)
        self.downloads += 1


def move_to_meta(programs):
    for node in (node for program in programs for node in program.nodes):
        for owner in (node, *(view.buffer for view in node.inputs)):
            tensors = {name: x for name, x in vars(owner).items() if isinstance(x, torch.Tensor)}
            vars(owner).update({name: x.to("meta") for name, x in tensors.items()})
        if hasattr(node, "matrix"):
            node.matrix.parts = [part.to("meta") for part in node.matrix.parts]


def runner_on_meta(model, backend):
    runner = build_runner(model, WINDOW, cpu(native=False))
    if backend.executor is None:
        model.float().to("meta")
    else:
        move_to_meta(runner.trace())
    runner.layers = [
        replace(x, keys=x.keys.to("meta"), values=x.values.to("meta")) for x in runner.layers
    ]
    runner._hidden = runner._hidden.to("meta")
    runner.use(replace(backend, transfer=Unfetched(backend.transfer)))
    return runner


def launch_on_meta(name, backend, adapter=None, layouts=()):
    model = family_model(name).bfloat16()
    if layouts:
        model, _ = pack_model(model, layouts)
    bench = Bench(runner := runner_on_meta(model, backend))
    everything = Views(30, True, True, True, 0.9, 40, tuple(range(40)), (3, 4))
    edited = Sampling(0.7, 5, 0.9, 0.1, True, 1, 1, 1.2, ((3, 1.0),), (1, 2, 3))
    stops = StopRules(token_ids=frozenset([2]), min_tokens=3)
    bench.add(job([1, 2, 3], list(range(1, 60)), max_tokens=3, top_k=2))
    bench.add(job([1, 2, 4], max_tokens=3, sampling=edited, stops=stops))
    bench.add(job([5], max_tokens=1, sampling=Sampling(top_p=0.9)), NeverTwice(6))
    bench.add(
        job(
            [6, 7],
            max_tokens=3,
            sampling=edited,
            views=everything,
            prompt_views=replace(everything, post_sampling=False),
        )
    )
    taught = Views(64, temperature=2, variance=True, groups=(np.int32([3, 4]).tobytes(),))
    bench.add(job([8, 9, 10], prompt_views=taught, starts=(2,)))
    carried = Views(2, temperature=0.7, processed=True, sampling_mask=True, routed_experts=True)
    bench.add(job([8, 9], max_tokens=3, sampling=edited, views=carried))
    for number in (1, 2) if adapter else ():
        runner.adapters._device = backend.device
        runner.adapters.load(number, adapter)
        bench.add(job([1, 2, 3], max_tokens=3, top_k=2), adapter=number)
    for _ in range(2):  # the second feeds tokens that have not arrived
        batch = bench.core._scheduler.plan(Limits(512, 16))
        with NoBlockingCopies():
            if error := bench.core._worker.launch(batch).error:
                raise error
    assert (batch.feed.tokens == -1).all()
    assert runner.backend.transfer.downloads == 2
    return batch.feed


@pytest.mark.parametrize("name", PACKED | RECURRENT)
def test_a_launch_never_waits_for_the_device(launches, on_meta, name):
    launch_on_meta(name, on_meta)
    assert {"multiply", "pick_best", "draw"} <= {kernel.__name__ for kernel, _ in launches}


@pytest.mark.parametrize(("name", "capability"), [("qwen3_vl", 90), ("gemma3", 80)])
def test_nor_does_a_launch_with_an_image(launches, on_meta, name, capability):
    runner = runner_on_meta(language_model(name), on_meta)
    tokens = tokens_of(name, seeing_oracle(name).ask(picture(0)))
    feed = feed_of(runner, (tokens, 0, len(tokens.ids)))
    with torch.inference_mode(), NoBlockingCopies():
        assert runner.forward(feed).is_meta
    [rope, *_] = [x for x in launches if x[0].__name__ == "rows" and "tl.cos" in x[0].src]
    compiled(*rope, capability)


def test_nor_does_a_launch_on_packed_weights(launches, on_meta):
    launch_on_meta("gpt_oss", on_meta, layouts=["Q4_K", "MXFP4"])
    assert "sum_spans" in {kernel.__name__ for kernel, _ in launches}
    assert sum(x.get("HELD") is not None and x.get("order") is not None for _, x in launches) > 1


class NothingFromTheHost(TorchDispatchMode):
    """It also sees what a tensor's subclass does."""

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented
        tensors = [x for x in tree_leaves((arguments, keywords)) if isinstance(x, torch.Tensor)]
        assert all(x.is_meta or not x.ndim for x in tensors), operation
        return operation(*arguments, **(keywords or {}))


@pytest.mark.parametrize(("name", "orders"), [("MXFP4", 0), ("Q3_K", 0), ("GPTQ", 1)])
def test_pytorch_reads_packed_weights_without_the_host(monkeypatch, name, orders):
    weight = StoredWeight(random_tensor(name, 12, 96, orders=orders).to("meta"))
    ids, rows = torch.arange(3, device="meta"), torch.empty(3, 96, device="meta")

    def uses():
        product = torch.nn.functional.linear(rows, weight)
        return weight[ids].shape, product.shape, (weight.view(3, 4, 96)[:, :2] + 1).shape

    uses()  # as before a graph's capture
    monkeypatch.delattr(torch, "tensor")
    with NothingFromTheHost():
        assert uses() == ((3, 96), (3, 12), (3, 2, 96))


@pytest.mark.parametrize(
    ("name", "tokens", "capability"), [("Q4_K", 1, 90), ("GPTQ", 2000, 90), ("Q5_1", 2000, 80)]
)
def test_packed_products_compile_ahead_of_time(monkeypatch, launches, name, tokens, capability):
    monkeypatch.setattr(linear, "_is_hopper", lambda: capability == 90)
    weights = lay_out(Matrix(random_tensor(name, 1, 128, 1024, orders=int(name == "GPTQ"))))
    rows = Pieces(torch.empty(tokens, 2, 1024, dtype=torch.float16), torch.empty(tokens))
    linear.multiply(rows, weights, torch.float32)
    linear.look_up(rows.scales[:, None], weights, 1024)
    codes = {kernel.__name__: compiled(kernel, given, capability).asm for kernel, given in launches}
    loop = codes["multiply"]["ttgir"].rpartition("scf.for")[2].rpartition("tt.num_stages")[0]
    assert "async_copy_global_to_local" in loop
    assert "tt.load" not in loop  # all is prefetched
    assert "local_alloc" not in loop  # the codes are unpacked in registers


def test_a_programs_kernels_compile_ahead_of_time(launches, on_meta):
    launch_on_meta("qwen3_next", on_meta)
    names = {"rows", "look_up", "sort_rows", "history", "scan"}
    distinct = {x[0].src: x for x in launches if x[0].__name__ in names}.values()
    for launch, capability in zip(distinct, cycle([80, 90])):
        compiled(*launch, capability)
    assert names == {kernel.__name__ for kernel, _ in distinct}


@pytest.mark.parametrize("capability", [80, 90])
def test_every_variant_of_a_product_compiles_ahead_of_time(launches, capability):
    weights = pack(torch.empty(1, 4096, 4096, dtype=torch.bfloat16, device="meta"))
    for tokens in linear.variant_sizes(1, weights, is_grouped=False):
        rows = Pieces(*(x[0] for x in pack(torch.empty(1, tokens, 4096, device="meta"))))
        linear.multiply(rows, weights, torch.float32)
    products = [launch for launch in launches if launch[0].__name__ == "multiply"]
    variants = [(arguments["TILE_ROWS"], arguments["SPLIT"]) for _, arguments in products]
    assert variants == [(16, True), (64, True), (128, True), (128, False)]
    for launch in products:
        code = compiled(*launch, capability).asm
        assert ("wgmma" if capability == 90 else "mma.sync") in code["ptx"]
        # The sum of blocks has not been folded into the tensor core's own.
        assert re.search(r"%part\w* = arith.addf", code["ttgir"])


@pytest.mark.parametrize("changes", [{}, {"executor": None}], ids=["Triton", "PyTorch"])
def test_nor_does_a_launch_with_adapters(launches, on_meta, tmp_path, changes):
    on_meta = replace(on_meta, **changes)
    assert {*launch_on_meta("llama", on_meta, wide_adapter(tmp_path)).adapters} == {0, 1, 2}


def wide_adapter(folder):
    """It needs no reading of the base's weights, which have no values on `meta`."""
    targets = ["embed_tokens", "q_proj", "lm_head"]
    settings = {"target_modules": targets, "modules_to_save": ["norm"]}
    save_trained(family_model("llama"), folder, save_embedding_layers=False, **settings)
    return stored_adapter(folder)


def test_the_adapters_kernels_compile_ahead_of_time(launches, on_meta, tmp_path):
    launch_on_meta("qwen2", on_meta, wide_adapter(tmp_path))
    ours = [x for x in launches if x[0].fn.__module__.endswith("adapter_kernels")]
    distinct = {(x[0].__name__, x[1].get("bias") is None): x for x in ours}
    assert len(distinct) == 4  # `expand` with and without a bias
    for launch, capability in zip(distinct.values(), cycle([90, 80])):
        assert "tf32" not in compiled(*launch, capability).asm["ptx"]


@pytest.mark.parametrize(
    ("wait", "error"),
    [(lambda x: x.sum().item(), RuntimeError), (lambda x: x.new_tensor([1.0]), AssertionError)],
)
def test_a_wait_would_show(launches, on_meta, wait, error):
    def waiting(logits, count):
        wait(logits)
        return on_meta.summarise(logits, count)

    with pytest.raises(error):
        launch_on_meta("llama", replace(on_meta, summarise=waiting))


def test_one_copy_each_way_carries_arrays_of_all_kinds():
    arrays = [
        np.arange(3, dtype=np.uint8),
        np.ones((2, 5))[:, 1::2],
        np.arange(0),
        np.arange(6).reshape(2, 3).T,
    ]
    tensors = staged().upload(arrays)
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == 1
    for array, tensor in zip(arrays, tensors, strict=True):
        assert tensor.data_ptr() % 16 == 0
        np.testing.assert_array_equal(tensor.numpy(), array, strict=True)
    tensors = [torch.randn(3, 4)[:, :2], torch.arange(5), torch.empty(2, 0), torch.tensor(True)]
    for array, tensor in zip(staged().download(tensors)(), tensors, strict=True):
        assert array.shape == tensor.shape
        np.testing.assert_array_equal(array, tensor.numpy())
