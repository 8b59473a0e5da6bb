"""Finding a GGUF, refusing a bad one in one line, and its identity."""

import shutil
import subprocess
import sys
from contextlib import suppress
from functools import cache

import numpy as np
import pytest
from huggingface_hub import ModelInfo, constants

from logprobe.cli import main
from logprobe_workers.checkpoints import checkpoint, contents
from logprobe_workers.checkpoints.checkpoint import commit_of, fetch, open_checkpoint
from logprobe_workers.checkpoints.gguf import hub
from logprobe_workers.checkpoints.gguf.header import StoredTensor, read_header
from logprobe_workers.deployments.pinning import Pins, load_pinned
from logprobe_workers.messages.errors import StartupError
from logprobe_workers.messages.options import ModelOptions
from logprobe_workers.text.service import TextService
from serve_app.settings import ModelSettings
from tests.support.gguf_files import Type, original_model, save_gguf
from tests.support.models import sentencepiece_tokenizer

COMMIT = "c" * 40


@cache
def llama():
    return original_model("Llama")


@pytest.fixture
def path(tmp_path):
    return save_gguf(tmp_path / "model.gguf", llama())


def refusal(model):
    with pytest.raises(StartupError) as caught:
        fetch(ModelOptions(model=str(model)), weights=True)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def flip_last_weight(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("metadata", "words"),
    [
        ({"general.architecture": "mamba\n"}, "architecture is 'mamba\\n'; those served"),
        ({"general.type": "adapter"}, "'general.type' is 'adapter'"),
        ({"llama.expert_count": 8}, "'llama.expert_count' is 8"),
        ({"llama.attention.scale": 0.5}, "sets 'llama.attention.scale', which is not read"),
        ({"llama.attention.causal": False}, "'llama.attention.causal' is False"),
        ({"llama.rope.dimension_count": 4}, "'llama.rope.dimension_count' is 4"),
        ({"llama.rope.scaling.type": "longrope"}, "is 'longrope'"),
        ({"llama.rope.freq_base": float("nan")}, "is nan"),
        ({"llama.attention.head_count": [4, 2]}, "head_count' is an array"),
        ({"llama.attention.head_count": 0}, "head_count' is 0"),
        ({"llama.context_length": 2**31 - 1}, "context_length' is 2147483647"),
        ({"llama.block_count": None}, "lacks llama.block_count"),
        ({"llama.block_count": 2**31 - 1}, "lacks the tensor blk.2.attn_norm.weight"),
        ({"llama.block_count": 1}, "holds 'blk.1.attn_k.weight', which the model would not use"),
        ({"llama.feed_forward_length": 96}, "shape [32, 64], but its metadata implies [32, 96]"),
    ],
)
def test_metadata_that_is_false_or_not_read_is_refused(tmp_path, metadata, words):
    assert words in refusal(save_gguf(tmp_path / "model.gguf", llama(), metadata))


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({"blk.0.attn_q.scale": np.ones(1, np.float32)}, "holds 'blk.0.attn_q.scale'"),
        ({"blk.0.attn_q.bias": np.ones(32, np.float32)}, "holds 'blk.0.attn_q.bias'"),
        ({"output_norm.weight": None}, "lacks the tensor output_norm.weight"),
        ({"rope_freqs.weight": np.zeros(4, np.float32)}, "must be 4 positive numbers"),
        ({"blk.0.attn_q.weight": np.ones((32, 32), np.int8)}, "cannot dequantise its I8"),
        ({"output_norm.weight": (np.ones(34, np.uint8), Type.Q8_0)}, "only matrices may be"),
    ],
)
def test_tensors_that_are_missing_or_not_read_are_refused(tmp_path, tensors, words):
    assert words in refusal(save_gguf(tmp_path / "model.gguf", llama(), {}, tensors))


def test_a_cut_file_is_refused(path):
    data = path.read_bytes()
    for size in (4, 7, 30, 600, 5000, 20_000, len(data) - 1):
        path.write_bytes(data[:size])
        assert "it is cut short" in refusal(path)
    assert f"with {len(data) - 1:,} of its {len(data):,} bytes" in refusal(path)


def test_other_files_are_refused(path):
    for start, words in {
        b"": "not a GGUF file",
        b"version https://git-lfs.github.com/spec/v1\n": "run `git lfs pull`",
        b"GGUF\1\0\0\0": "of GGUF version 1",
        b"GGUF\0\0\0\3": "big-endian",
        b"GGUF\3\0\0\0" + b"\x7f" * 16: "it announces",
    }.items():
        path.write_bytes(start)
        assert words in refusal(path)
    assert "There is no file" in refusal(path.with_name("other.gguf"))
    assert "For a GGUF, name the file itself" in refusal(path.parent)


def test_a_file_that_is_no_gguf_does_not_hide_a_model_of_its_name(path, monkeypatch):
    (snapshot := path.with_name("snapshot")).mkdir()
    (snapshot / "config.json").write_text("{}")
    monkeypatch.setattr(checkpoint, "_download", lambda *_: snapshot)
    monkeypatch.chdir(path.parent)
    path.with_name("gpt2").write_text("scores")
    assert fetch(ModelOptions(model="gpt2"), weights=True) == snapshot
    shutil.copy(path, "gpt2")
    assert fetch(ModelOptions(model="gpt2"), weights=True).samefile("gpt2")


def test_a_path_may_begin_at_the_home_folder(path, monkeypatch):
    monkeypatch.setenv("HOME", str(path.parent))
    options = ModelOptions(model=f"~/{path.name}", tokenizer="~")
    assert fetch(options, weights=True) == path
    assert checkpoint.fetch_tokenizer(options) == path.parent
    path.with_name("config.json").write_text("{}")
    assert fetch(ModelOptions(model="~"), weights=True) == path.parent
    assert ModelSettings(lora_modules=["a=~/b"]).adapter_folders == {"a": f"{path.parent}/b"}


def test_the_extension_may_be_in_upper_case(tmp_path):
    save_gguf(tmp_path / "a.gguf", llama(), split_max_tensors=12)
    first, _ = sorted(part.rename(part.with_suffix(".GGUF")) for part in list(tmp_path.iterdir()))
    assert fetch(ModelOptions(model=str(first)), weights=True) == first
    assert "There is no file" in refusal(tmp_path / "other.GGUF")


def test_no_damage_to_a_header_gives_another_kind_of_error(path):
    data, generator = path.read_bytes(), np.random.default_rng(0)
    end = min(tensor.offset for tensor in read_header(path).tensors.values())
    reasons = []
    for at in (*generator.integers(4, 600, 150), *generator.integers(end - 1300, end, 150)):
        path.write_bytes(data[:at] + bytes([generator.choice([0, 1, 9, 255])]) + data[at + 1 :])
        with suppress(pytest.fail.Exception):  # a change may be harmless
            reasons.append(refusal(path))
    assert len(reasons) > 150


def test_a_split_set_must_be_whole(tmp_path):
    first = save_gguf(tmp_path / "a.gguf", llama(), split_max_tensors=8)
    _, second, third = sorted(tmp_path.iterdir())
    assert f"name {first.name}" in refusal(second)
    assert "must end in -00001-of-00003.gguf" in refusal(shutil.copy(first, tmp_path / "b.gguf"))
    shutil.copy(third, second)
    assert "must end in -00003-of-00003.gguf" in refusal(first)
    second.unlink()
    assert f"its split set lacks {second.name}" in refusal(first)


def test_the_command_refuses_a_bad_file_in_one_line(path, capsys):
    path.write_bytes(path.read_bytes()[:-1])
    assert main(["score", "a", "--local", str(path)]) != 0
    [line] = capsys.readouterr().err.splitlines()
    assert "cut short" in line


def test_the_identity_follows_the_contents_of_every_part_and_not_the_names(tmp_path):
    def read(name, metadata=None, change=lambda last: None):
        first = save_gguf(tmp_path / f"{name}.gguf", llama(), metadata, split_max_tensors=12)
        change(tmp_path / f"{name}-00002-of-00002.gguf")
        return open_checkpoint(ModelOptions(model=str(first)), weights=True).contents

    usual = read("a")
    (tmp_path / "config.json").write_text("{}")
    assert read("b") == usual
    tuned = read("c", change=flip_last_weight)
    assert (tuned.descriptions, tuned.weights != usual.weights) == (usual.descriptions, True)
    assert read("d", {"tokenizer.chat_template": "other"}).descriptions != usual.descriptions


def test_replicas_are_held_to_the_file_and_to_the_other_tokenizer(path, tmp_path):
    sentencepiece_tokenizer().save_pretrained(folder := tmp_path / "tokenizer")
    settings, pins = ModelSettings(model=str(path), tokenizer=str(folder)), Pins()
    load_pinned(str, settings.tokenizer_options(), pins, weights=False)
    load_pinned(str, settings.engine_options(False), pins, weights=True)
    flip_last_weight(path)
    with pytest.raises(StartupError, match=r"The weights of .* changed"):
        load_pinned(str, settings.engine_options(False), pins, weights=True)
    (folder / "chat_template.jinja").write_text("other")
    with pytest.raises(StartupError, match=r"The config or tokenizer of .* changed"):
        load_pinned(str, settings.tokenizer_options(), pins, weights=False)
    with pytest.raises(StartupError, match="changed while they were loaded"):
        load_pinned(lambda _: shutil.copy(__file__, path), settings, Pins(), weights=False)


def test_the_tokenizer_service_reads_no_weights(path, monkeypatch):
    monkeypatch.delattr(StoredTensor, "read")
    monkeypatch.delattr(contents, "_digest_file")
    service, _ = load_pinned(TextService, ModelOptions(model=str(path)), Pins(), weights=False)
    assert service.info.eos_token == "<|endoftext|>"


def test_other_models_do_not_wait_for_the_gguf_package():
    code = "import sys, logprobe_workers.deployments.pinning; assert 'gguf' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """Stands in for a repository on the Hub. Lists the files that are downloaded from it."""
    remote, cached, asked = tmp_path / "remote", tmp_path / "models--someone--tiny", []
    (remote / "Q8_0").mkdir(parents=True)
    for name in ("tiny-Q4_K_M", "tiny.bf16", "tiny-F16", "mmproj-F16", "a-Q2_K", "b-Q2_K"):
        save_gguf(remote / f"{name}.gguf", llama())
    save_gguf(remote / "Q8_0/tiny-Q8_0.gguf", llama(), split_max_tensors=12)

    def download(repository, name, revision):
        asked.append((name, revision))
        for folder in (cached / "refs", (cached / "snapshots" / COMMIT / name).parent):
            folder.mkdir(parents=True, exist_ok=True)
        (cached / "refs/main").write_text(COMMIT)
        return shutil.copy(remote / name, cached / "snapshots" / COMMIT / name)

    files = [{"rfilename": str(path.relative_to(remote))} for path in remote.rglob("*.gguf")]
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub, "model_info", lambda name, **_: ModelInfo(id=name, siblings=files))
    monkeypatch.setattr(hub, "hf_hub_download", download)
    return asked


def from_hub(tag):
    return fetch(ModelOptions(model=f"someone/tiny:{tag}"), weights=True)


def test_a_tag_names_one_file_of_a_repository(downloads):
    for tag in ("q4_k_m", "F16", "BF16", "b-Q2_K.gguf"):
        assert commit_of(from_hub(tag)) == COMMIT
    names = ["tiny-Q4_K_M.gguf", "tiny-F16.gguf", "tiny.bf16.gguf", "b-Q2_K.gguf"]
    assert [name for name, _ in downloads] == names
    assert "it has F16, Q2_K, Q4_K_M, Q8_0, bf16." in refusal("someone/tiny:Q4_K")
    assert "after the colon: a-Q2_K.gguf, b-Q2_K.gguf." in refusal("someone/tiny:Q2_K")


def test_a_split_set_comes_from_one_commit_and_then_from_the_cache(downloads, monkeypatch):
    def unreachable(repository, **_):
        raise ConnectionError

    first = from_hub("Q8_0")
    assert [revision for _, revision in downloads] == [None, COMMIT]
    monkeypatch.setattr(hub, "model_info", unreachable)
    assert (from_hub("Q8_0"), len(downloads)) == (first, 2)
    assert "could not be fetched" in refusal("someone/tiny:F16")
