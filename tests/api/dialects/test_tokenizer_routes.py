import pytest

from tests.support.models import TRIMMING_TEMPLATE

TEXT = "Thé 🦉 is on"


@pytest.mark.parametrize("special", [None, True, False])
def test_prompt(local, tokenizer, special):
    ids = tokenizer(TEXT, add_special_tokens=special is not False).input_ids
    reply = local.post("/tokenize", prompt=TEXT, add_special_tokens=special)
    assert reply == {"count": len(ids), "max_model_len": 256, "tokens": ids, "token_strs": None}


def test_text_may_be_empty_or_longer_than_the_window(local, tokenizer):
    assert local.post("/tokenize", prompt="", add_special_tokens=False)["tokens"] == []
    assert local.post("/tokenize", prompt=TEXT * 100)["tokens"] == tokenizer(TEXT * 100).input_ids


@pytest.mark.parametrize("opens_a_reply", [True, False])
def test_messages(local, tokenizer, opens_a_reply):
    fields = {"add_generation_prompt": opens_a_reply}
    messages = [{"role": "user", "content": TEXT}]
    expected = tokenizer.apply_chat_template(messages, **fields)["input_ids"]
    assert local.post("/tokenize", messages=messages, **fields)["tokens"] == expected


def test_offsets_point_at_each_tokens_bytes(local):
    reply = local.post("/tokenize", prompt=TEXT, return_offsets=True, return_token_strs=True)
    pieces, data = reply["pieces"], TEXT.encode()
    assert [piece["id"] for piece in pieces] == reply["tokens"]
    assert [piece["token"] for piece in pieces] == reply["token_strs"]
    assert b"".join(bytes(piece["bytes"]) for piece in pieces) == b"<s> " + data
    for piece in pieces[2:]:  # after BOS and the token with SentencePiece's added space
        assert data[piece["byte_offset"] :].startswith(bytes(piece["bytes"]))
        assert piece["text_offset"] == len(data[: piece["byte_offset"]].decode(errors="ignore"))


def test_llamacpp_spelling(local, tokenizer):
    ids = tokenizer(TEXT, add_special_tokens=False).input_ids
    assert local.post("/tokenize", content=TEXT) == {"tokens": ids}
    assert local.post("/tokenize", content=TEXT, add_special=True) == {"tokens": [1, *ids]}
    assert local.post("/tokenize", content="") == {"tokens": []}
    tokens = local.post("/tokenize", content=TEXT, with_pieces=True)["tokens"]
    assert [token["id"] for token in tokens] == ids
    pieces = [token["piece"] for token in tokens]
    assert [piece for piece in pieces if isinstance(piece, list)] == [[b] for b in "🦉".encode()]
    assert "".join(piece for piece in pieces if isinstance(piece, str)) == " Thé  is on"


@pytest.mark.parametrize("text", [TEXT, " led by a space", ""])
@pytest.mark.parametrize("special", [False, True])
def test_detokenize(local, tokenizer, text, special):
    ids = tokenizer(text, add_special_tokens=special).input_ids
    expected = tokenizer.decode(ids)
    assert local.post("/detokenize", tokens=ids) == {"prompt": expected, "content": expected}


def test_tokenizer_info_is_served_on_request(local, limited):
    assert local.http.get("/tokenizer_info").status_code == 404
    assert limited.http.get("/tokenizer_info").json() == {
        "eos_token": "</s>",
        "bos_token": "<s>",
        "pad_token": None,
        "chat_template": TRIMMING_TEMPLATE,
    }


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "content": "a"}, "prompt"),
        ("/tokenize", {"content": "a", "parse_special": False}, "parse_special"),
        ("/tokenize", {"content": "a" * 41}, "content"),
        ("/tokenize", {"prompt": "🦉" * 6, "return_offsets": True}, "prompt"),
        ("/detokenize", {"tokens": [512]}, "tokens"),
        ("/detokenize", {"tokens": ["a"]}, "tokens"),
        ("/detokenize", {"tokens": [300] * 41}, "tokens"),
        ("/detokenize", {"tokens": [0] * 33}, "tokens"),  # <unk> spells five bytes
    ],
)
def test_refusals(limited, path, fields, param):
    assert limited.refusal(path, **fields)["param"] == param


def test_detokenize_gives_the_pieces_of_tokenize(local):
    encoded = local.post("/tokenize", prompt="Thé 🦉", return_offsets=True)
    pieces = local.post("/detokenize", tokens=encoded["tokens"], return_pieces=True)["pieces"]
    assert pieces == [{n: own[n] for n in ("id", "token", "bytes")} for own in encoded["pieces"]]
