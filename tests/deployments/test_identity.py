"""`system_fingerprint` follows what a model's files hold, and nothing else."""

import asyncio
import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest

from logprobe_workers.checkpoints import contents
from logprobe_workers.messages.errors import StartupError
from logprobe_workers.messages.options import ModelOptions
from serve_app import in_process
from serve_app.settings import Settings
from tests.support.models import tiny_model


def fingerprint(folder, **options):
    settings = Settings(models=[{"model": str(folder), "cache_slots": 256} | options])
    workers = in_process.load_workers(settings.models[0].options())
    workers.engine.close()
    return asyncio.run(in_process.local_service(settings, workers)).model(None).fingerprint


def weights_digest(folder):
    return contents.read_contents(folder, weights=True, code=False).weights


def edit(path, change):
    data = json.loads(path.read_bytes())
    change(data)
    path.write_text(json.dumps(data))


def swap_two_tokens(tokenizer):
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["e"] = vocab["e"], vocab["a"]


@pytest.fixture
def folder(tiny_folder, tmp_path):
    """Where the Hub's cache would keep it."""
    return Path(shutil.copytree(tiny_folder, tmp_path / "snapshots" / ("a" * 40)))


def test_whatever_can_change_a_number_changes_it(folder):
    seen = [fingerprint(folder)]
    tiny_model(seed=1).save_pretrained(folder)
    seen.append(fingerprint(folder))
    edit(folder / "config.json", lambda config: config.update(rms_norm_eps=0.1))
    seen.append(fingerprint(folder))
    edit(folder / "tokenizer.json", swap_two_tokens)
    seen.append(fingerprint(folder))
    for options in ({"chat_template": "{{ messages }}"}, {"dtype": "bfloat16"}):
        seen.append(fingerprint(folder, **options))
    assert len(set(seen)) == len(seen)


def test_a_touched_copy_with_another_name_and_other_neighbours_keeps_it(local, folder):
    for path in folder.iterdir():
        os.utime(path, (1, 1))
    for name in ("results.json", "pytorch_model.bin", "consolidated.safetensors"):
        (folder / name).write_text("{}")
    served = local.post("/v1/completions", prompt="The")["system_fingerprint"]
    assert fingerprint(folder, served_model_name="other") == served


def test_every_shard_counts(tmp_path):
    tiny_model().save_pretrained(tmp_path, max_shard_size="50KB")
    shards, seen = list(tmp_path.glob("*.safetensors")), {weights_digest(tmp_path)}
    for shard in shards:
        shard.write_bytes(shard.read_bytes()[:-1])
        seen.add(weights_digest(tmp_path))
    assert len(seen) == len(shards) + 1 > 2


def test_a_large_file_is_read_again_only_after_a_write(folder, tmp_path, monkeypatch):
    path, reads, file_digest = folder / "model.safetensors", [], hashlib.file_digest
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(contents, "_MEMOIZED_FROM_BYTES", path.stat().st_size)
    monkeypatch.setattr(
        hashlib,
        "file_digest",
        lambda file, kind: reads.append(file.name) or file_digest(file, kind),
    )
    monkeypatch.setattr(contents, "_SETTLED_NANOSECONDS", 10**12)
    first = weights_digest(folder)
    monkeypatch.setattr(contents, "_SETTLED_NANOSECONDS", 0)
    assert weights_digest(folder) == weights_digest(folder) == first
    assert reads.count(str(path)) == 2  # while it was too young to be remembered, and once since
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(bytes(before.st_size))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert weights_digest(folder) != first


def test_in_process_too_a_change_during_loading_is_refused(folder, monkeypatch):
    monkeypatch.setattr(
        in_process, "LocalWorkers", lambda _: tiny_model(seed=1).save_pretrained(folder)
    )
    with pytest.raises(StartupError, match="changed while they were loaded"):
        in_process.load_workers(ModelOptions(model=str(folder)))
