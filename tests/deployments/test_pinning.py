"""Replicas that start after a model's files have changed."""

import asyncio
import os
import shutil
from pathlib import Path

import pytest

from logprobe_workers.checkpoints.checkpoint import fetch
from logprobe_workers.deployments import engine_replica
from logprobe_workers.deployments.engine_replica import EngineReplica
from logprobe_workers.deployments.pinning import ENGINE, FILES, TOKENIZER, Pins
from logprobe_workers.deployments.tokenizer_service import TokenizerService
from logprobe_workers.messages.errors import StartupError
from logprobe_workers.messages.options import ModelOptions
from tests.support.models import tiny_model

REFUSAL = "changed after the server started"


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return Path(shutil.copytree(tiny_folder, tmp_path / "model"))


@pytest.fixture
def options(folder):
    return ModelOptions(model=str(folder), device="cpu", cache_slots=256)


@pytest.fixture
def pins():
    return Pins({}, "build")


def start_engine(options, pins):
    replica = EngineReplica(options, pins=pins)
    replica._engine.close()
    return replica


def change_last_byte(path):
    """Leaves the file's size and time as they were, as some ways of copying do."""
    data, state = path.read_bytes(), path.stat()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    os.utime(path, ns=(state.st_atime_ns, state.st_mtime_ns))


@pytest.mark.parametrize("start", [TokenizerService, start_engine])
def test_a_change_to_any_file_of_the_model_stops_a_later_replica(folder, options, pins, start):
    start_engine(options, pins)
    paths = list(folder.iterdir())
    assert {"model.safetensors", "config.json", "tokenizer.json"} < {path.name for path in paths}
    if start is TokenizerService:  # which reads no weights
        paths.remove(folder / "model.safetensors")
    for path in paths:
        change_last_byte(path)
        with pytest.raises(StartupError, match=REFUSAL):
            start(options, pins)
        change_last_byte(path)
    start(options, pins)


def test_a_copy_with_other_times_and_neighbours_is_the_same_model(folder, options, pins):
    first = start_engine(options, pins)
    for path in folder.iterdir():
        os.utime(path, (1, 1))
    for name in ("results.json", "notes.txt", "training_args.bin", "evaluate.py"):
        (folder / name).write_text("{}")
    assert start_engine(options, pins)._identity == first._identity


def test_a_new_build_takes_up_new_files_under_another_identity(folder, options, pins):
    old = start_engine(options, pins)
    tiny_model(seed=1).save_pretrained(folder)
    new = start_engine(options, Pins(pins.store, "next build"))
    assert asyncio.run(new.describe(old._identity)).code == "model_changed"


@pytest.mark.parametrize("load_fails", [False, True])
def test_a_change_during_loading_is_refused_and_pins_nothing(
    folder, options, pins, monkeypatch, load_fails
):
    def load(options):
        tiny_model(seed=1).save_pretrained(folder)
        if load_fails:
            raise StartupError("Cannot load.")

    monkeypatch.setattr(engine_replica, "_load", load)
    with pytest.raises(StartupError, match="changed while they were loaded"):
        EngineReplica(options, pins=pins)
    assert pins.store == {}


def test_of_two_first_replicas_with_different_files_the_slower_is_refused(
    options, pins, monkeypatch
):
    monkeypatch.setattr(engine_replica, "_load", lambda _: pins.setdefault(FILES, "elsewhere"))
    with pytest.raises(StartupError, match=REFUSAL):
        EngineReplica(options, pins=pins)


def test_a_template_file_outside_the_folder_is_pinned_too(options, pins, tmp_path):
    path = tmp_path / "template.jinja"
    options = options.model_copy(update={"chat_template": str(path)})
    path.write_text("{{ messages }}")
    TokenizerService(options, pins)
    path.write_text("{{ messages[0] }}")
    with pytest.raises(StartupError, match=f"chat template .* {REFUSAL}"):
        TokenizerService(options, pins)


def test_a_tokenizer_that_is_kept_hands_its_pins_to_the_next_build(options, pins):
    asyncio.run(TokenizerService(options, pins).reconfigure("next build"))
    for name in (FILES, TOKENIZER):
        assert Pins(pins.store, "next build").get(name) == pins.get(name) is not None


def test_a_kept_engine_is_not_paired_with_a_tokenizer_of_other_files(folder, options, pins):
    kept, following = start_engine(options, pins), Pins(pins.store, "next build")
    (folder / "generation_config.json").write_text('{"eos_token_id": 5}')
    TokenizerService(options, following)
    asyncio.run(kept.reconfigure((following.scope, 300)))
    assert following.get(ENGINE) is None


def test_a_replica_in_another_precision_is_refused(options, pins):
    start_engine(options, pins)
    with pytest.raises(StartupError, match=f"precision .* {REFUSAL}"):
        start_engine(options.model_copy(update={"dtype": "bfloat16"}), pins)


def test_replicas_keep_to_the_first_commit_when_the_branch_moves(
    tiny_folder, options, pins, tmp_path, monkeypatch
):
    first, second, branch, fetched = "a" * 40, "b" * 40, ["a" * 40], []
    for commit in (first, second):
        shutil.copytree(tiny_folder, tmp_path / "snapshots" / commit)

    def download_config(model, name, revision):
        commit, branch[0] = revision or branch[0], second  # already within the first start
        return tmp_path / "snapshots" / commit / name

    def download(model, revision, **patterns):
        fetched.append(revision)
        return tmp_path / "snapshots" / revision

    monkeypatch.setattr("logprobe_workers.checkpoints.checkpoint.get_hf_file_metadata", str)
    monkeypatch.setattr("logprobe_workers.checkpoints.checkpoint.hf_hub_download", download_config)
    monkeypatch.setattr("logprobe_workers.checkpoints.checkpoint.snapshot_download", download)
    options = options.model_copy(update={"model": "someone/tiny"})
    for start in (TokenizerService, start_engine, TokenizerService):
        start(options, pins)
    assert set(fetched) == {first}
    assert asyncio.run(TokenizerService(options, Pins()).describe()).commit == second


def test_without_the_hub_the_cache_is_used_at_once(tiny_folder, options, monkeypatch):
    def unreachable(url):
        raise ConnectionError

    asked = []
    monkeypatch.setattr("logprobe_workers.checkpoints.checkpoint.get_hf_file_metadata", unreachable)
    monkeypatch.setattr(
        "logprobe_workers.checkpoints.checkpoint.snapshot_download",
        lambda model, revision, local_files_only, **_: (
            asked.append((revision, local_files_only)) or tiny_folder
        ),
    )
    fetch(options.model_copy(update={"model": "someone/tiny", "revision": "next"}), weights=True)
    assert asked == [("next", True)]


def test_all_replicas_serve_the_first_one_s_window(options, pins):
    def window(slots):
        replica = start_engine(options.model_copy(update={"cache_slots": slots}), pins)
        return asyncio.run(replica.describe()).window

    assert [window(100), window(200)] == [100, 100]
    with pytest.raises(StartupError, match="set max_model_len to 50"):
        window(50)
