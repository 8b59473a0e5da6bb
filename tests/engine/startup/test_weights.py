"""Checkpoints that hold more than a model uses, or also see pictures."""

import copy
import gc

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    modeling_utils,
)

from logprobe_workers.checkpoints.checkpoint import open_checkpoint
from logprobe_workers.engine.runners import stored_weights
from logprobe_workers.engine.runners.stored_weights import stored
from logprobe_workers.engine.startup.hardware import cpu
from logprobe_workers.engine.startup.selection import build_runner
from logprobe_workers.engine.startup.weights import load_model
from logprobe_workers.messages.options import ModelOptions
from tests.engine.startup.test_selection import assert_serves, refusal
from tests.support.bench import Bench, assert_reports_match, cpu_runner, job
from tests.support.families import EXPERTS, HEADS, family_model
from tests.support.local import local_server
from tests.support.models import save_tiny_model, sentencepiece_tokenizer, tiny_model


def with_extra(folder, name):
    path = folder / "model.safetensors"
    save_tiny_model(folder)
    save_file(
        {key: own.clone() for key, own in load_file(path).items()} | {name: torch.ones(32)}, path
    )
    return str(folder)


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.self_attn.q_proj.bias",
        "model.layers.1.self_attn.q_norm.weight",
        "model.layers.2.input_layernorm.weight",
        "lm_head.bias",
    ],
)
def test_a_tensor_that_would_change_results_is_refused(tmp_path, name):
    assert f"holds {name}," in refusal(with_extra(tmp_path, name))


def test_another_head_is_only_mentioned(tmp_path, caplog):
    with local_server(with_extra(tmp_path, "v_head.summary.weight")) as api:
        assert assert_serves(api, tiny_model(), "packed")["quantization"] is None
    assert "such as v_head.summary.weight" in caplog.text


def test_an_adapter_that_would_go_unused_is_refused(tmp_path):
    save_tiny_model(tmp_path)
    save_file({"lora_A.weight": torch.ones(1)}, tmp_path / "adapter_model.safetensors")
    assert "holds an adapter" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("name", "without"), [("gemma2", []), ("qwen3_moe", ["native-layers"]), ("bloom", [])]
)
def test_a_mixed_checkpoint_is_held_as_it_is_stored_and_computed_in_float32(
    tmp_path, name, without
):
    model = family_model(name)
    for place, weight in enumerate(model.parameters()):
        weight.data = weight.to([torch.bfloat16, torch.float32, torch.float16][place % 3])
    types = {key: weight.dtype for key, weight in model.named_parameters()}
    model.save_pretrained(tmp_path)
    sentencepiece_tokenizer().save_pretrained(tmp_path)
    options = ModelOptions(model=str(tmp_path))
    loaded = load_model(open_checkpoint(options, weights=True), options, cpu())
    assert {key: weight.dtype for key, weight in loaded.named_parameters()} == types
    with local_server(str(tmp_path), None, {"without": without}) as api:
        # Gemma's scale, the root of 32, would be off by 1e-4 if it were built in bfloat16.
        card = assert_serves(api, model.float(), "plain" if name == "bloom" else "packed")
    assert card["dtype"] == "float32"


def test_pytorchs_layers_keep_no_wider_copy_of_a_matrix():
    model = tiny_model(tie_word_embeddings=True).bfloat16().float()
    cpu_runner(model, native=False)
    assert {stored(weight).dtype for weight in model.parameters() if weight.ndim > 1} == {
        torch.bfloat16
    }
    assert model.lm_head.weight is model.get_input_embeddings().weight
    with pytest.raises(TypeError, match="need more bits"):
        model.lm_head.weight.mul_(1.1)
    assert (2 * model.lm_head.weight).equal(model.lm_head.weight.mul_(2))


def test_traced_layers_let_go_of_the_weights_that_they_have_packed():
    model = family_model("deepseek_v3").bfloat16()
    held = [StorageWeakRef(x.untyped_storage()) for x in model.parameters() if x.ndim > 1]
    runner = cpu_runner(model)
    gc.collect()
    assert runner.varies_because is None
    assert all(storage.expired() for storage in held)


def test_no_block_of_a_gpu_is_reserved_for_float32_weights(tiny_folder, monkeypatch):
    reserved, own = [], cpu()
    monkeypatch.setattr(modeling_utils, "caching_allocator_warmup", lambda *_: reserved.append(1))
    monkeypatch.setattr(type(own), "is_gpu", True)  # so that loading names its device
    options = ModelOptions(model=tiny_folder)
    load_model(open_checkpoint(options, weights=True), options, own)
    assert not reserved
    AutoModelForCausalLM.from_pretrained(tiny_folder, device_map="cpu")
    assert reserved


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_a_layer_of_size_zero(dtype):
    model = tiny_model(
        "qwen2_moe", **EXPERTS, num_key_value_heads=2, shared_expert_intermediate_size=0
    ).to(dtype)
    runner, echo = build_runner(copy.deepcopy(model), 256, cpu()), job(range(300, 310), top_k=1)
    assert runner.kind == "packed"
    assert_reports_match(Bench(runner).run(echo), echo, model.float())


@pytest.mark.parametrize("name", ["mamba", "chunked attention"])
def test_a_batched_product_widens_one_matrix_at_a_time(name, monkeypatch):
    model, widened = family_model(name).bfloat16().float(), []
    runner = cpu_runner(copy.deepcopy(model), native=False)
    monkeypatch.setattr(
        stored_weights,
        "_widened",
        lambda x: widened.append(stored(x) is not x and x.shape) or stored(x).float(),
    )
    echo = job(*([300 + at, 7, 8] for at in range(5)), max_tokens=2, top_k=1)
    assert_reports_match(Bench(runner).run(echo), echo, model)
    assert widened
    # A convolution's weight is [channels, 1, length].
    assert all(len(shape) < 3 or shape[1] == 1 for shape in widened if shape)


def test_on_a_gpu_the_plain_runner_gives_sdpa_no_groups(monkeypatch):
    class Noting(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            if function is torch.nn.functional.scaled_dot_product_attention:
                heads.add((arguments[0].shape[1], arguments[1].shape[1]))
            return function(*arguments, **keywords or {})

    monkeypatch.setattr(type(cpu()), "is_gpu", True)
    runner, heads = cpu_runner(family_model("scaled queries"), native=False), set()
    with Noting():
        reports = Bench(runner).run(echo := job(range(300, 320), max_tokens=2, top_k=1))
    assert heads == {(4, 4)}
    assert_reports_match(reports, echo, family_model("scaled queries"))


def test_a_constant_that_a_model_rounds_on_purpose_is_kept(tmp_path):
    sizes = {"lru_width": 32, "num_hidden_layers": 3}
    with local_server(save_tiny_model(tmp_path, "recurrent_gemma", **sizes)) as api:
        assert_serves(api, tiny_model("recurrent_gemma", **sizes), "plain")


_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}


@pytest.mark.parametrize(
    ("kind", "text", "vision"),
    [
        ("mistral3", {"model_type": "mistral"}, {"num_hidden_layers": 1, "num_attention_heads": 2}),
        (
            "qwen3_vl",
            {"rope_parameters": _MROPE},
            {"depth": 1, "num_heads": 2, "out_hidden_size": 32},
        ),
    ],
)
def test_a_model_that_sees_pictures_is_served_for_its_text(tmp_path, kind, text, vision):
    text |= HEADS | {"vocab_size": 512, "hidden_size": 32, "intermediate_size": 64}
    text |= {"num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 256}
    vision |= {"hidden_size": 16, "intermediate_size": 16}
    config = AutoConfig.for_model(
        kind, text_config=text | {"initializer_range": 0.3}, vision_config=vision
    )
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(tmp_path)
    sentencepiece_tokenizer().save_pretrained(tmp_path)
    with local_server(str(tmp_path)) as api:
        assert_serves(api, model, "packed")
