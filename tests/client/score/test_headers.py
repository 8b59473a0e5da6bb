"""Files in which a row or a title looks like the header."""

import httpx
import pytest

from logprobe.errors import InputError, LogprobeError
from logprobe.files.readers.source import open_source
from logprobe.files.readers.tables import Dialect, Table
from logprobe.transport.connection import read_reply


@pytest.fixture
def read(tmp_path):
    def rows(data, encoding=None):
        (tmp_path / "rows.csv").write_bytes(data)
        with open_source(tmp_path / "rows.csv", encoding) as source:
            table = Table.find(source, ["text"], Dialect())
            return [record.fields for record in table.records()]

    return rows


def test_a_row_that_holds_the_columns_name_is_no_header(read):
    with pytest.raises(LogprobeError, match="no header"):
        read(b"id,type,body\n1,text,hello\n2,image,bye\n")


def test_a_title_that_is_the_columns_name_is_no_header(read):
    assert read(b"Text\n\nid;text\n1;hello\n") == [{"id": "1", "text": "hello"}]


def test_one_column_keeps_a_row_that_equals_its_name(read):
    assert [row["text"] for row in read(b"text\ncat\ntext\ndog\n")] == ["cat", "text", "dog"]


def test_no_rows_of_one_column_are_skipped_as_titles(read):
    with pytest.raises(LogprobeError, match="no header"):
        read(b"word\ncat\ntext\ndog\n")
    assert read(b"Words\n\ntext\ndog\n") == read(b"sep=,\ntext\ndog\n") == [{"text": "dog"}]


def test_utf_16_without_a_mark_needs_its_byte_order(read):
    with pytest.raises(LogprobeError, match="utf-16-le"):
        read("text\n你好".encode("utf-16-le"), "utf-16")


def test_a_nan_spoils_only_its_row():
    with pytest.raises(InputError, match="NaN"):
        read_reply(httpx.Response(500, json={"error": {"message": "NaN", "code": "not_finite"}}))


def test_r_s_missing_value_is_no_text(score, write):
    outcome = score(write("r.csv", '"","text","n"\n"1",NA,1\n"2","NA",2\n"3","yes",NA\n'))
    errors = [result.get("error") for result in outcome.results]
    assert errors == ["The field 'text' is missing.", None, None]
    assert [row["text"] for row in outcome.rows] == ["NA", "NA", "yes"]
    assert score(write("pandas.csv", "text,n\nNA,1\n")).status == 0
