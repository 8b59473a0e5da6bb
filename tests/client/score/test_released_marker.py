"""A run that version 0.1.0 left unfinished still resumes. What it wrote is spelled out here, and
must not follow the source."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

from tests.support.models import TRIMMING_TEMPLATE
from workers.checkpoint import open_checkpoint
from workers.messages.options import ModelOptions

ROWS = b'{"id": 0, "text": "yes"}\n{"id": 1, "text": "wren"}\n{"id": 2, "text": "owl"}\n'
WRITTEN = (
    b'{"id":0,"text":"yes","logprobe":{"log_likelihood":-7.504976272583008,"token_count":1,'
    b'"perplexity":1817.0621500703724,"bits_per_byte":3.6091306834816144}}\n'
)


def released_fingerprint(folder):
    weights = Path(folder, "model.safetensors").stat()
    version = f"[('model.safetensors', {weights.st_size}, {weights.st_mtime_ns})]"
    facts = (folder, version, TRIMMING_TEMPLATE, "float32", 256, "0.1.0")
    return "fp_" + hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


@pytest.mark.parametrize(
    ("mark", "encoding"), [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le")]
)
def test_a_released_run_resumes(score, write, tiny_folder, mark, encoding):
    rows = (mark + ROWS.decode()).encode(encoding)
    marker = {
        "--window": 256,
        "--stride": 128,
        "the input": hashlib.sha256(rows).hexdigest(),
        "the model or the server's version": released_fingerprint(tiny_folder),
        "--format": "jsonl",
        "--encoding": encoding,
        "--delimiter": None,
        "--field": None,
        "--template": None,
        "--result-field": "logprobe",
    }
    write("out.jsonl.unfinished", json.dumps(marker))
    output = write("out.jsonl", WRITTEN + b'{"id":1,"te')
    outcome = score(write("rows.jsonl", rows), "-o", output)
    assert outcome.status == 0, outcome.err
    assert "Resuming after row 1 of 3" in outcome.err
    assert output.read_bytes().startswith(WRITTEN)
    assert [json.loads(line)["id"] for line in output.read_bytes().splitlines()] == [0, 1, 2]


@pytest.mark.parametrize("commit", ["a" * 40, "named"])
def test_a_snapshot_s_version_is_its_name(tiny_folder, tmp_path, commit):
    folder = shutil.copytree(tiny_folder, tmp_path / "snapshots" / commit)
    assert open_checkpoint(ModelOptions(model=str(folder)), weights=False).version == commit
