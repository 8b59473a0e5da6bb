"""`TextStream` against a plain statement of the rules, over whole texts."""

from hypothesis import given, settings
from hypothesis import strategies as st

from logprobe_workers.messages.jobs import StopRules
from logprobe_workers.text.replies.stopping import TextStream
from logprobe_workers.text.tokens.vocabulary import Vocabulary

PIECES = (b"a", b"b", b"ab", b" a", b"\xc3", b"\xa9", b"\xa9b", b"a\xc3", b"\xc3\xa9", b"<s>", b"")
VOCABULARY = Vocabulary(PIECES, frozenset([9]), frozenset(), False)
TOKENS = st.lists(st.integers(0, len(PIECES) - 1), min_size=1, max_size=14)
STOPS = st.lists(st.text("ab é", min_size=1, max_size=4), max_size=3).map(tuple)


def run(tokens, rules):
    stream, placed = TextStream(VOCABULARY, rules), []
    for count, token in enumerate(tokens, 1):
        placed += stream.push(token, last=count == len(tokens))
        if stream.stopped_by is not None:
            break
    assert len(placed) == count, "every token is released once"
    return placed, stream.stopped_by


def text_of(tokens):
    return b"".join(PIECES[token] for token in tokens if token != 9).decode(errors="replace")


@settings(max_examples=600)
@given(TOKENS, STOPS, st.booleans())
def test_text_ends_at_the_first_token_that_completes_a_stop_string(tokens, stops, include):
    expected = (len(tokens), text_of(tokens), None)
    for count in range(len(tokens), 0, -1):
        text = text_of(tokens[:count])
        if found := [(text.find(stop), len(stop), stop) for stop in stops if stop in text]:
            start, length, stop = min(found)
            expected = (count, text[: start + length * include], stop)

    placed, stopped_by = run(tokens, StopRules(stops, include_in_output=include))
    text = "".join(token.text for token in placed)
    assert (len(placed), text, stopped_by) == expected
    offsets = [token.text_offset for token in placed]
    assert offsets == sorted(offsets)
    assert offsets[-1] <= len(text)
    for token, where in zip(tokens, placed, strict=False):
        assert where.shown == (token < 9 and where.text_offset < len(text))
        if where.shown and PIECES[token].isascii():
            assert (
                PIECES[token].decode().startswith(text[where.text_offset :][: len(PIECES[token])])
            )


def test_min_tokens_postpones_stop_strings():
    placed, stopped_by = run([0, 1, 0, 1, 0], StopRules(("b",), min_tokens=3))
    assert ("".join(token.text for token in placed), stopped_by) == ("aba", "b")


def test_a_stop_token_has_no_width_unless_it_is_kept():
    for include, text in ((False, "a\ufffd"), (True, "a\ufffdb")):
        placed, stopped_by = run([7, 1, 0], StopRules((), frozenset([1]), 0, include))
        assert ("".join(token.text for token in placed), stopped_by) == (text, 1)
        assert (placed[1].text_offset, placed[1].shown) == (2, include)
