"""A GGUF gives its original's numbers, or those of its dequantised weights."""

import gguf
import numpy as np
import pytest
import torch

from logprobe_workers.checkpoints.checkpoint import open_checkpoint
from logprobe_workers.checkpoints.formats import weight as formats
from logprobe_workers.checkpoints.formats.ggml_blocks import PACKED_TYPES
from logprobe_workers.checkpoints.gguf.architectures import _ARCHITECTURES
from logprobe_workers.checkpoints.packing.tensor import PackedTensor
from logprobe_workers.checkpoints.reading import Reading, lazy_state, stored_weights
from logprobe_workers.engine.startup.weights import widening
from logprobe_workers.messages.errors import StartupError
from logprobe_workers.messages.options import ModelOptions
from tests.engine.startup.test_quantized import assert_same_weights, loaded
from tests.engine.startup.test_selection import assert_serves
from tests.support.gguf_files import (
    ARCHITECTURES,
    FAMILIES,
    Type,
    converted_tensors,
    original_model,
    save_gguf,
    save_quantized_gguf,
)
from tests.support.local import local_server
from tests.support.oracle import assert_close, distributions

IDS = np.random.default_rng(0).integers(512, size=48)


def assert_same_numbers(model, original):
    for length in (20, 48):  # on both sides of LongRoPE's switch
        assert_close(distributions(model, IDS[:length]), distributions(original, IDS[:length]))


def test_every_architecture_that_is_served_is_tested():
    assert {ARCHITECTURES.get(kind, kind) for kind, _ in FAMILIES.values()} == set(_ARCHITECTURES)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_architecture_gives_its_original_s_numbers(tmp_path, family):
    original = original_model(family)
    assert_same_numbers(loaded(save_gguf(tmp_path / "model.gguf", original)).float(), original)


@pytest.mark.parametrize("family", ["Llama", "Qwen2"])
def test_projections_that_the_converter_has_fused_are_split(tmp_path, family):
    original = original_model(family)
    tensors = converted_tensors(original)
    for name in [name for name in tensors if "attn_q." in name]:
        parts = [name.replace("_q.", f"_{role}.") for role in "qkv"]
        tensors[name.replace("_q.", "_qkv.")] = np.concatenate([tensors[part] for part in parts])
        tensors |= dict.fromkeys(parts)
    assert_same_weights(loaded(save_gguf(tmp_path / "model.gguf", original, {}, tensors)), original)


def random_blocks(kind, shape, generator):
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = generator.integers(256, size=(np.prod(shape) // weights, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        blocks[~np.isfinite(gguf.dequantize(blocks, kind)).all(1)] = 0
    return blocks.reshape(*shape[:-1], -1)


def test_every_type_gives_the_weights_that_the_gguf_package_gives(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "_WEIGHTS_AT_ONCE", 100 * 256)  # pieces that cut a head
    original = original_model("Llama", hidden_size=256, intermediate_size=256, num_hidden_layers=4)
    types, generator = [Type.F16, *gguf.quants._type_traits], np.random.default_rng(0)
    shapes = {name: x.shape for name, x in converted_tensors(original).items() if x.ndim == 2}
    assert len(shapes) >= len(types) >= 25
    stored = {
        name: (random_blocks(kind, shape, generator), kind)
        for (name, shape), kind in zip(shapes.items(), types, strict=False)
    }
    model = loaded(save_gguf(tmp_path / "model.gguf", original, {}, stored))
    layouts = {x.weights.layout for x in model.parameters() if isinstance(x, PackedTensor)}
    assert len(layouts) == len(PACKED_TYPES) == 13
    others = sorted({kind.name for kind in types} - {"F16", "BF16", *PACKED_TYPES})
    assert widening(model).endswith(f"% of its quantised weights are widened ({', '.join(others)})")
    found = converted_tensors(model)
    for name, (blocks, kind) in stored.items():
        assert np.array_equal(found[name], gguf.dequantize(blocks, kind)), kind.name


@pytest.mark.parametrize(
    ("family", "label", "quantization"),
    [("Llama 3.1", "MOSTLY_Q4_K_M", "Q4_K_M"), ("gpt-oss", "MOSTLY_F16", "MXFP4")],
)
def test_a_quantised_file_is_served_with_its_template(tmp_path, family, label, quantization):
    model, metadata = original_model(family), {"general.file_type": gguf.LlamaFileType[label].value}
    path = save_quantized_gguf(tmp_path / "model.gguf", model, Type.Q4_0, Type.MXFP4, metadata)
    # These belong to some other model.
    for name in ("generation_config.json", "chat_template.json", "adapter_model.bin"):
        (tmp_path / name).write_text("{")
    before = set(tmp_path.iterdir())
    with local_server(str(path)) as api:
        described = assert_serves(api, model, "packed")
        body = {"messages": [{"role": "user", "content": "ab"}], "max_tokens": 1}
        usage = api.http.post("/v1/chat/completions", json=body).json()["usage"]
    assert (described["quantization"], described["dtype"]) == (quantization, "float32")
    assert "widened" not in described["runner_reason"]
    assert usage["prompt_tokens"] == len("<user\n_>\n<assistant\n")
    assert set(tmp_path.iterdir()) == before


def test_a_16_bit_file_is_not_quantised_and_keeps_its_type(tmp_path):
    path = save_quantized_gguf(tmp_path / "model.gguf", model := original_model("Qwen2"), Type.F16)
    assert open_checkpoint(ModelOptions(model=str(path)), weights=False).quantization is None
    half = loaded(path, "bfloat16")
    assert half.lm_head.weight.dtype == torch.float16
    assert_same_weights(half, model)


def test_a_split_set_is_one_model(tmp_path):
    original = original_model("Llama 3.1")
    first = save_gguf(tmp_path / "a.gguf", original, split_max_tensors=9, small_first_shard=True)
    assert first.name == "a-00001-of-00004.gguf"
    assert_same_numbers(loaded(first), original)


def test_a_rank_reads_its_own_share(tmp_path):
    path = save_gguf(tmp_path / "model.gguf", original := original_model("gpt-oss"))
    checkpoint = open_checkpoint(ModelOptions(model=str(path)), weights=True)
    state = lazy_state(checkpoint, stored_weights(checkpoint, None), Reading(torch.float32))
    for name, weight in original.named_parameters():
        assert state[name].get_shape() == list(weight.shape)
        assert torch.equal(state[name][(slice(2, 4),)], weight[2:4])


def test_the_size_check_counts_the_packed_weights(tmp_path):
    path = save_quantized_gguf(tmp_path / "model.gguf", model := original_model("Llama"), Type.Q4_0)
    packed = sum(x.numel() for x in model.parameters() if x.ndim > 1) * 18 // 32
    with pytest.raises(StartupError, match=r"GiB are free\.$"):
        loaded(path, free=packed)
    assert_same_weights(half := loaded(path, "bfloat16", free=packed * 11 // 10), model)
    assert isinstance(half.lm_head.weight, PackedTensor)


def test_the_original_gives_the_settings_that_a_file_does_not_record(tmp_path):
    original = original_model("Mistral", sliding_window=4)
    path = save_gguf(tmp_path / "model.gguf", original)
    original.config.save_pretrained(tmp_path / "original")
    original_model("Mistral", sliding_window=4, hidden_size=64).config.save_pretrained(tmp_path)

    def config(folder):
        options = ModelOptions(model=str(path), tokenizer=str(folder))
        return open_checkpoint(options, weights=False).config

    found = type(original)(config(tmp_path / "original"))
    found.load_state_dict(loaded(path).state_dict())
    assert_same_numbers(found, original)
    assert not hasattr(config(tmp_path), "sliding_window")  # a model of another size has no say


def test_a_download_with_a_gap_is_refused(tmp_path):
    path = save_gguf(tmp_path / "model.gguf", original_model("Llama"))
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    with pytest.raises(StartupError, match=r"norm\.weight is all zeros, as in a download"):
        loaded(path)
