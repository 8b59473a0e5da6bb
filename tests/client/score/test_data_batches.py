"""What a worker of `logprobe.data.score` makes of a batch. Ray's part is in tests/cluster."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from logprobe import LogprobeError, data
from logprobe.files.readers.locations import Location
from logprobe.files.resuming.marker import Pinned

TABLE = pa.table({"text": ["The wren sings", "yes"], "other": ["wren The", "no"]})


@pytest.mark.usefixtures("borrowed_engine")
@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ({"rows": "words"}, "--rows words"),
        ({"min_k": 0.5, "rank": True}, "--min-k 0.5 --rank"),
        ({"choices_fields": ("text", "other")}, "--choices-fields text other"),
        (
            {"choices": {"a": ["x", "y"], "b": "z"}, "values": {"b": 2, "a": 1}, "system": "s"},
            "--wordings a x y --wordings b z --values 1 2 --system s",
        ),
    ],
)
def test_options_mean_what_the_flags_do(score, tiny_folder, tmp_path, options, flags):
    pq.write_table(TABLE, file := tmp_path / "rows.parquet")
    score(file, *flags.split(), "-o", tmp_path / "out.parquet")
    expected = pq.read_table(tmp_path / "out.parquet")
    scorer = data._BatchScorer(
        data._flags(tiny_folder, 1, dict(options)),
        Pinned("2020-01-01T00:00:00", None),
        Location.of(""),
    )
    try:
        [table] = scorer(TABLE)
    finally:
        scorer._scorer.close()
    placeless = [name for name in expected.column_names if name != "logprobe.line"]
    assert table.select(placeless).to_pylist() == expected.select(placeless).to_pylist()
    assert b'"fingerprint":"fp_' in table.schema.metadata[b"logprobe.run"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rows": "letters"}, "`rows` must be one of"),
        ({"choices": ["a"], "choices_field": "o"}, "only one of"),
        ({"choices": {"a": "x"}, "values": {"b": 1}}, "the labels' names"),
        ({"choices_fields": "text"}, "must be a list"),
        ({"group_by": "other"}, "groupby"),
        ({"max_model_len": 1}, "`max_model_len`"),
    ],
)
def test_a_mistake_is_told_before_any_worker_starts(options, cause):
    with pytest.raises(LogprobeError, match=cause):
        data._flags("model", 1, options)
