import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from serve_app.api.http import json_body
from serve_app.api.http.json_body import loads_in_slices

LONG = list(range(700))
_LEAVES = st.sampled_from([LONG, [7], 1.5, None, str(LONG), f'\\"{LONG}', "\\", '"', [[]], ["a"]])
_KEYS = st.sampled_from(["a", "b\\", str(LONG)])
_VALUES = st.recursive(_LEAVES, lambda inner: st.lists(inner) | st.dictionaries(_KEYS, inner))


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    monkeypatch.setattr(json_body, "_SLICE_BYTES", 100)


@given(_VALUES)
def test_any_document_reads_as_it_does_whole(value):
    assert loads_in_slices(orjson.dumps(value)) == value


def test_no_call_gets_a_long_array_whole(monkeypatch):
    commas, loads = [], orjson.loads
    monkeypatch.setattr(
        orjson, "loads", lambda text: commas.append(text.count(b",")) or loads(text)
    )
    body = b'{"a": %a, "b": 1, "a": [%a]}' % (LONG, LONG)
    assert loads_in_slices(body) == {"a": [LONG], "b": 1}
    assert max(commas) < 50


@pytest.mark.parametrize("fault", [b",", b",,1", b" 1", b",01"])
@pytest.mark.parametrize("digits", range(1020, 1080, 7))
def test_a_fault_at_any_place_in_a_slice_is_refused(fault, digits):
    with pytest.raises(ValueError, match="near byte"):
        loads_in_slices(b"[%b1%b]" % (b"1," * (digits + 10), fault))
