"""Adapters against `peft` on eager transformers."""

import copy
import json

import peft
import pytest
import safetensors.torch
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from logprobe_workers.messages.errors import RequestError
from logprobe_workers.messages.layer_selection import LayerSelection
from tests.support.adapters import assert_adapters_share_steps, save_adapter, stored_adapter
from tests.support.bench import Bench, assert_reports_match, cpu_runner, job
from tests.support.families import WINDOW, family_model
from tests.support.models import tiny_model

FAMILIES = [
    *("llama", "qwen2", "gpt2", "opt", "phi3", "gemma3", "qwen2_moe", "gpt_oss", "deepseek_v3"),
    *("qwen3_5", "lfm2", "mamba", "granite4", "bloom", "falcon"),
]
LAYER = "base_model.model.model.layers.1.mlp.up_proj"


@pytest.mark.parametrize("name", FAMILIES)
def test_two_adapters_and_the_base_share_steps(name, tmp_path):
    model = family_model(name)
    bench = assert_adapters_share_steps(cpu_runner(copy.deepcopy(model), WINDOW), model, tmp_path)
    assert bench.stats.steps == 4


@pytest.mark.parametrize("name", ["gpt2", "qwen2_moe", "granite4"])
def test_where_pytorch_runs_the_layers(name, tmp_path):
    model = family_model(name)
    assert_adapters_share_steps(cpu_runner(copy.deepcopy(model), native=False), model, tmp_path)


def test_in_chunks_and_with_eviction(tmp_path):
    model = family_model("qwen3_5")
    runner = cpu_runner(copy.deepcopy(model), WINDOW)
    assert assert_adapters_share_steps(
        runner, model, tmp_path, slots=30, step_tokens=5
    ).stats.pauses


def test_an_adapter_that_overflows_fails_alone(runner, eager, tmp_path):
    save_adapter(eager, tmp_path)
    path = tmp_path / "adapter_model.safetensors"
    huge = {name: 1e37 * value for name, value in safetensors.torch.load_file(path).items()}
    safetensors.torch.save_file(huge, path)
    bench, echo = Bench(runner), job([5, 6, 7], top_k=1)
    runner.adapters.load(9, stored_adapter(tmp_path))
    broken, sound = bench.add(echo, adapter=9), bench.add(echo)
    bench.finish()
    assert bench.errors.keys() == {broken}
    assert bench.errors[broken].code == "not_finite"
    assert_reports_match(bench.reports(sound), echo, eager)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            {f"{LAYER}.lora_A.weight": torch.ones(4, 31)},
            r"shape \[4, 31\], and should have \[4, 32",
        ),
        ({f"{LAYER}.lora_B.weight": torch.ones(64, 5)}, r"lora_B.weight has the shape \[64, 5\]"),
        ({f"{LAYER}.lora_B.weight": None}, "up_proj has only lora_A"),
        ({f"{LAYER}.lora_B.weight": torch.full((64, 4), torch.nan)}, "no finite numbers"),
        ({f"{LAYER}.lora_B.weight": torch.ones(64, 4, dtype=torch.int8)}, "no finite numbers"),
        ({f"{LAYER}.lora_magnitude_vector": torch.ones(64)}, "lora_magnitude_vector is no factor"),
        ({LAYER.replace(".1.", ".2.") + ".lora_A.weight": torch.ones(4, 32)}, "layers.2.mlp"),
        ({f"{LAYER}.weight": torch.ones(64, 32)}, "up_proj.weight is no factor"),
        ({f"{LAYER}.base_layer.weight": torch.ones(64, 32)}, "base_layer.weight is no factor"),
        ({"base_model.model.score.weight": torch.ones(2, 32)}, "score.weight is no factor"),
        ({"base_model.model.lm_head.weight": torch.ones(520, 32)}, "resized vocabulary.* 520 "),
        ({"base_model.model.model.norm.weight": torch.ones(31)}, r"norm.weight has the shape"),
    ],
)
def test_tensors_that_cannot_be_applied_are_named(runner, eager, tmp_path, change, words):
    save_adapter(eager, tmp_path)
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"target_modules": ".*"}))
    path = tmp_path / "adapter_model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes()) | change
    safetensors.torch.save_file({k: v for k, v in tensors.items() if v is not None}, path)
    with pytest.raises(RequestError, match=words):
        runner.adapters.load(1, stored_adapter(tmp_path))


@pytest.mark.parametrize(("name", "layer"), [("deepseek_v3", "kv_b_proj"), ("mamba", "dt_proj")])
def test_a_layer_whose_weight_is_read_directly_is_refused(name, layer, tmp_path):
    save_adapter(family_model(name), tmp_path, target_modules=[layer])
    with pytest.raises(RequestError, match=layer):
        cpu_runner(family_model(name), WINDOW).adapters.load(1, stored_adapter(tmp_path))


def test_an_adapter_from_a_model_that_also_sees(runner, tmp_path):
    merged = save_adapter(tiny_model(), tmp_path)
    path = tmp_path / "adapter_model.safetensors"
    tensors = {
        name.replace(".layers.", ".language_model.layers."): value
        for name, value in safetensors.torch.load(path.read_bytes()).items()
    }
    config = tmp_path / "adapter_config.json"
    config.write_text(config.read_text().replace(".layers.", ".language_model.layers."))
    tensors["base_model.model.model.vision_tower.q_proj.lora_A.weight"] = torch.ones(4, 8)
    safetensors.torch.save_file(tensors, path)
    assert_gives(runner, tmp_path, merged)


def assert_gives(runner, folder, expected):
    bench, echo = Bench(runner), job([5, 6, 7], top_k=1)
    runner.adapters.load(3, stored_adapter(folder))
    task = bench.add(echo, adapter=3)
    bench.finish()
    assert_reports_match(bench.reports(task), echo, expected)


BY_ENDS = {"target_modules": ["q_proj", "mlp.up_proj", "proj"]}


@pytest.mark.filterwarnings("ignore:.*unexpected adapter keys")
@pytest.mark.parametrize(
    "narrower",
    [
        BY_ENDS,
        {"target_modules": r".*\.1\.(mlp\..*_proj|self_attn\.[qk])"},
        {"target_modules": "all-linear", "exclude_modules": ["v_proj", "0.mlp.up_proj", "proj"]},
        {"exclude_modules": r".*\.mlp\..*|model"},
        BY_ENDS | {"layers_to_transform": 0},
        BY_ENDS | {"layers_to_transform": []},
        BY_ENDS | {"layers_to_transform": [1], "layers_pattern": "layers"},
        BY_ENDS | {"layers_to_transform": [1], "layers_pattern": ["h", "lay.*s"]},
        {"target_modules": ["q_proj", "model.layers.0.mlp.up_proj"], "layers_to_transform": [1]},
    ],
    ids=str,
)
def test_only_the_layers_that_the_config_selects_are_changed(runner, tmp_path, narrower):
    save_adapter(tiny_model(), tmp_path)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | narrower))
    expected = peft.PeftModel.from_pretrained(tiny_model(), tmp_path).merge_and_unload()
    assert_gives(runner, tmp_path, expected)


def test_a_pattern_that_never_ends_is_refused(monkeypatch):
    monkeypatch.setattr("logprobe_workers.messages.layer_selection._MATCH_SECONDS", 0.01)
    with pytest.raises(ValueError, match=r"target_modules.*timed out"):
        LayerSelection(r"(.|\w)*(.|\w)*\1\2\d").selects("model_layers_self_attn_q_proj" * 3)


def test_an_all_linear_adapter_for_smolvlm(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16}
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    text = tiny_model().config.to_dict()
    config = AutoConfig.for_model(
        "idefics3", text_config=text, vision_config=vision, pad_token_id=None
    )
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    merged = save_adapter(model, tmp_path)
    tensors = safetensors.torch.load_file(tmp_path / "adapter_model.safetensors")
    assert any("connector.modality_projection" in name for name in tensors)
    assert_gives(cpu_runner(model), tmp_path, merged)
