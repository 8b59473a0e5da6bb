"""Checkpoints that hold more than a model uses, or also see pictures."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.models.llama.modeling_llama import LlamaMLP

from tests.engine.startup.test_selection import assert_serves, refusal
from tests.support.families import HEADS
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


def test_a_tensor_in_a_lower_precision_than_the_reported_one_is_refused(tmp_path, monkeypatch):
    save_tiny_model(tmp_path)
    initialise = LlamaMLP.__init__

    def with_a_narrow_layer(self, config):
        initialise(self, config)
        self.down_proj.bfloat16()

    monkeypatch.setattr(LlamaMLP, "__init__", with_a_narrow_layer)
    assert "keeps model.layers.0.mlp.down_proj.weight in torch.bfloat16" in refusal(tmp_path)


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
