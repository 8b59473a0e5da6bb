import unicodedata

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from logprobe_workers.messages.errors import RequestError
from logprobe_workers.text.chat.conversation import Conversation
from logprobe_workers.text.requests import EncodeRequest
from logprobe_workers.text.tokens.decoding import decode_prompt
from tests.support.models import GPT2, PYTHIA, SMOL
from tests.support.oracle import hf_tokenizer

# The space marker is the one character that SentencePiece cannot tell from a space.
TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="▁"), min_size=1, max_size=40)


def encode(service, source, **fields):
    request = EncodeRequest((source,), ("prompt",), 10**6, **{"offsets": True} | fields)
    return service.encode(request)[0]


def assert_offsets_locate(data, prompt, pieces):
    """Each piece lies at its byte offset, in the character at its text offset."""
    for piece, start, character in zip(
        pieces, prompt.byte_offsets, prompt.text_offsets, strict=True
    ):
        assert data[start : start + len(piece)] == piece
        assert len(data[:start].decode(errors="ignore")) == character


@given(TEXTS)
@example("a 🦉 naïve <|endoftext|>\n\n  x")
def test_byte_level_round_trip(service_for, text):
    service = service_for("gpt2")
    prompt, vocabulary = encode(service, text), service.info.vocabulary
    assert prompt.ids.tolist() == hf_tokenizer(GPT2).encode(text)
    assert vocabulary.join(prompt.ids) == text.encode()
    assert_offsets_locate(text.encode(), prompt, [vocabulary.pieces[t] for t in prompt.ids])
    from_ids = decode_prompt(prompt.ids, vocabulary)
    assert (from_ids.text, *from_ids.text_offsets) == (text, *prompt.text_offsets)


@given(TEXTS)
@example("  yes 🦉 Thé")
def test_sentencepiece_round_trip(service_for, tiny_folder, text):
    service = service_for("sentencepiece")
    prompt, vocabulary = encode(service, text), service.info.vocabulary
    assert prompt.ids.tolist() == hf_tokenizer(tiny_folder).encode(text)
    assert vocabulary.decode(prompt.ids[1:]) == text
    # Neither BOS nor the dummy space is part of the text.
    first, *rest = (vocabulary.pieces[token] for token in prompt.ids[1:])
    assert_offsets_locate(text.encode(), prompt, [b"", first[1:], *rest])


@pytest.mark.parametrize(("kind", "name"), [("pythia", PYTHIA), ("smol", SMOL)])
@given(TEXTS | st.text("e\u0301 🦉\u212b\u1100\u1161\x04\n", min_size=1))
@example(text="\U00040000")
def test_offsets_stay_in_the_text_where_the_tokenizer_changes_it(service_for, kind, name, text):
    service = service_for(kind)
    prompt = encode(service, text, must_fit=False)
    assert prompt.ids.tolist() == hf_tokenizer(name).encode(text)
    assert prompt.text == text
    for offsets, end in (
        (prompt.text_offsets, len(text)),
        (prompt.byte_offsets, len(text.encode())),
    ):
        assert (np.diff([0, *offsets, end]) >= 0).all()
    if kind == "pythia":
        spelled = service.info.vocabulary.join(prompt.ids).decode()
        assert unicodedata.normalize("NFC", spelled) == unicodedata.normalize("NFC", text)


def test_offsets_after_a_composed_accent(service_for):
    service = service_for("pythia")
    prompt = encode(service, "cafe\u0301 au 🦉")
    pieces = [service.info.vocabulary.pieces[token] for token in prompt.ids]
    at = pieces.index(b" au")
    assert (prompt.text_offsets[at], prompt.byte_offsets[at]) == (5, 6)
    assert (prompt.text_offsets[-1], prompt.byte_offsets[-1]) == (9, 14 - len(pieces[-1]))


def test_offsets_after_a_byte_that_the_vocabulary_lacks(service_for):
    service = service_for("smol")
    prompt = encode(service, "one\x04 two three")
    assert service.info.vocabulary.join(prompt.ids) == b"one two three"
    assert prompt.text_offsets.tolist() == [0, 4, 8]


def test_offsets_after_bytes_that_are_dropped_within_a_word(service_for):
    service = service_for("smol")
    prompt = encode(service, "x \x04\x06?!,. y")
    pieces = [service.info.vocabulary.pieces[token] for token in prompt.ids]
    assert dict(zip(pieces, prompt.text_offsets, strict=True))[b"!"] == 5


@pytest.mark.parametrize(
    ("kind", "opening"), [("smol", ""), ("pythia", ""), ("pythia", "e\u0301 ")]
)
@given(st.text("\x04\x06\U00040000?!,.é🦉 a\n", min_size=1))
def test_each_token_begins_at_its_own_first_byte(service_for, kind, opening, text):
    """Both lack the lead byte of U+40000. Pythia's normaliser also changes the opening."""
    service, data = service_for(kind), (opening + text).encode()
    prompt = encode(service, opening + text, must_fit=False)
    firsts = [service.info.vocabulary.pieces[token][0] for token in prompt.ids[bool(opening) :]]
    assert [data[at] for at in prompt.byte_offsets[bool(opening) :]] == firsts
    assert (np.diff(prompt.byte_offsets) > 0).all()


@given(st.lists(st.sampled_from([127, 94, 262, 172, 253, 99, 231, 50256, 64]), min_size=1))
def test_any_ids_decode_with_offsets_that_never_fall(service_for, ids):
    vocabulary = service_for("gpt2").info.vocabulary
    prompt = decode_prompt(np.array(ids), vocabulary)
    assert prompt.text == vocabulary.join(ids).decode(errors="replace")
    assert (np.diff([0, *prompt.text_offsets, len(prompt.text) - 1]) >= 0).all()
    for token, offset in zip(ids, prompt.text_offsets, strict=True):
        if vocabulary.pieces[token].isascii():
            assert prompt.text.startswith(vocabulary.pieces[token].decode(), offset)


def test_special_tokens_are_added_once(service_for):
    service = service_for("sentencepiece")
    for text in ("yes", "<s>yes", ""):
        assert encode(service, text).ids.tolist().count(1) == 1
    assert 1 not in encode(service, "yes", special_tokens=False).ids
    assert encode(service_for("gpt2"), "").ids.tolist() == [50256]


def test_a_text_far_too_long_is_refused_untokenised(service_for, monkeypatch):
    service = service_for("gpt2")
    monkeypatch.setattr(service._encoder, "encode", None)
    with pytest.raises(RequestError, match=r"at least \d+ tokens.*1024"):
        encode(service, "word " * 4_000_000)


def test_a_conversation_equals_transformers(service_for):
    messages = ({"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Hi"})
    expected = hf_tokenizer(SMOL).apply_chat_template(
        [messages[0] | {"role": "system"}, messages[1]], add_generation_prompt=True
    )
    prompt = encode(service_for("smol"), Conversation(messages), special_tokens=False)
    assert prompt.ids.tolist() == expected["input_ids"]
