"""Replies are built from parts whose regions are known, and then cut into tokens anywhere."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.utils.chat_parsing import parse_response

from logprobe_workers.messages.jobs import StopRules
from logprobe_workers.messages.replies import Splitting
from logprobe_workers.text.replies.regions import Scanner, state_after
from logprobe_workers.text.replies.splitting import SplitStream
from logprobe_workers.text.tokens.vocabulary import Vocabulary

CALLS = {"content": "json", "repeats": True}
LITERAL = {
    "reasoning_content": {"open": "<think>", "close": "</think>"},
    "tool_calls": {"open": "<tool_call>", "close": "</tool_call>"} | CALLS,
    "content": {},
}
PATTERNS = {
    "thinking": {"open_pattern": r"<think>\n?", "close_pattern": r"</think>\s*"},
    "tool_calls": {"open_pattern": r"\n?<tool_call>", "close_pattern": r"</tool_call>\s*"} | CALLS,
    "content": {"close_pattern": r"<end>\s*|$"},
}
ORDER = ["content", "reasoning", "tool_call", "markup"]


def template(fields):
    return {"start_anchor": "A:", "fields": fields}


def split(pieces, fields=LITERAL, rules=None, special=(), begun="", **options):
    vocabulary = Vocabulary(tuple(pieces), frozenset(special), frozenset(), False)
    source = json.dumps(template(fields))
    splitting = Splitting(source, state_after(begun, source), **options)
    stream, tokens = SplitStream(vocabulary, rules or StopRules(), splitting, 10**6), []
    for token in range(len(pieces)):
        tokens += stream.push(token, last=token == len(pieces) - 1)
        if stream.is_stopped:
            break
    return tokens


def message(tokens):
    shares = [share for token in tokens for share in token.deltas]
    texts = ("".join(s.text for s in shares if s.region == own) for own in ORDER[:2])
    return *texts, [tuple(share.call) for share in shares if share.call]


spaces = st.text(" \n", max_size=2).map(str.encode)
atoms = [
    b"a",
    b"b c",
    "é".encode(),
    "🦉".encode(),
    b"<t",
    b"</th",
    b"\xff",
    b"x\n\ny",
    b"\xe2\x80.",
]
words = st.lists(st.sampled_from(atoms), min_size=1, max_size=3).map(b"".join)
values = st.sampled_from(["é🦉", "</tool_call>", '"}}</tool_call>\\', "<think>", 1.5, None])


@st.composite
def replies(draw):
    """The stretches of one, as (region, bytes), and its calls."""
    stretches, calls = [], []
    kinds = draw(
        st.lists(st.sampled_from(["text", "thought", "call", "bad"]), min_size=1, max_size=5)
    )
    for before, kind in pairwise([None, *kinds]):
        is_marked = {before, kind} & {"thought", "call"}
        stretches.append(("markup" if is_marked else "content", draw(spaces)))
        if kind == "text":
            stretches.append(("content", draw(words)))
        elif kind == "bad":
            stretches.append(("content", b"<tool_call>" + draw(spaces) + b"{a} </tool_call>"))
        else:
            tag, region, inner = b"think>", "reasoning", draw(words)
            if kind == "call":
                calls.append(("f", json.dumps({"a": draw(values)}, ensure_ascii=False)))
                tag, region = b"tool_call>", "tool_call"
                inner = f'{{"name": "f", "arguments": {calls[-1][1]}}}'.encode()
            stretches += [("markup", b"<" + tag + draw(spaces)), (region, inner)]
            stretches.append(("markup", draw(spaces) + b"</" + tag))
    stretches.append(("markup" if kinds[-1] in ("thought", "call") else "content", draw(spaces)))
    return stretches, calls


@pytest.mark.parametrize("fields", [LITERAL, PATTERNS], ids=["literals", "patterns"])
@settings(max_examples=400)
@given(replies(), st.data())
def test_any_cut_into_tokens_gives_the_same_regions(fields, reply, data):
    stretches, calls = reply
    whole = b"".join(text for _, text in stretches)
    regions = [region for region, text in stretches for _ in text]
    cuts = sorted({0, len(whole), *data.draw(st.sets(st.integers(0, len(whole)), max_size=60))})
    tokens = split([whole[a:b] for a, b in pairwise(cuts)], fields)

    def text_of(own):
        return "".join(text.decode(errors="replace") for region, text in stretches if region == own)

    assert message(tokens) == (text_of("content"), text_of("reasoning"), calls)
    assert "".join(token.text for token in tokens) == text_of("content")
    for token, (start, end) in zip(tokens, pairwise(cuts), strict=True):
        assert token.region == min(regions[start:end], key=ORDER.index)
        assert token.shown == (token.region == "content")
        assert token.byte_offset == regions[:start].count("content")


def test_a_well_formed_reply_is_parsed_as_transformers_does():
    reply = "<think>\nHm.\n</think>\n\nSo.\n"
    reply += '<tool_call>\n{"name": "f", "arguments": {"a": 1}}</tool_call>'
    theirs = parse_response(reply, template(LITERAL), prefix="")
    content, thought, [(name, arguments)] = message(split([bytes([own]) for own in reply.encode()]))
    call = {"name": name, "arguments": json.loads(arguments)}
    assert theirs == {"content": content, "reasoning_content": thought, "tool_calls": [call]}


@pytest.mark.parametrize(
    ("begun", "reply", "expected"),
    [
        ("<think> A:<think>\n", "Hm</think> So", ("So", "Hm", [])),
        ("A:<think></think>\n", "\nSo ", ("So ", "", [])),
        ("A:<think>Well,", " hm </thi", ("", " hm </thi", [])),
        ("A:<thi", "nk>a", ("", "a", [])),
        ("A:Well ", " so", (" so", "", [])),
        ('A:<tool_call>{"name":', '"f"}</tool_call>', ("", "", [("f", "{}")])),
        ('A:<tool_call>{"name":', "}</tool_call>", ("}</tool_call>", "", [])),
        ('A:<tool_call>{"name":"f"}</tool_call>', " So", ("So", "", [])),
    ],
)
@pytest.mark.parametrize("fields", [LITERAL, PATTERNS], ids=["literals", "patterns"])
def test_the_prompt_may_begin_a_region_but_none_of_it_is_returned(begun, reply, expected, fields):
    assert message(split([own.encode() for own in reply], fields, begun=begun)) == expected


@pytest.mark.parametrize(
    "body",
    [
        *("", "[]", "3", '{"name": ""}', '{"name": 3}', '{"arguments": {}}', "[" * 9999),
        *('{"name": "f", "arguments": [1]}', '{"name": "f", "arguments": {"a": NaN}}'),
        *('{"name": "f", "parameters": {"a": 1}}', '{"name": "\\ud800"}', '{"name": "f}\n'),
    ],
    ids=lambda body: body[:30],
)
def test_what_is_no_call_stays_in_the_content(body):
    text = f"So \n<tool_call>{body}</tool_call> then"
    good = b'<tool_call>{"name": "g"}</tool_call>'
    assert message(split([text.encode(), good])) == (text, "", [("g", "{}")])


def test_arguments_are_the_model_s_own_text():
    arguments = '{"a":1.10, "b": 1e999, "c": 123456789012345678901234567890, "d": "\\ud800"}'
    reply = f'<tool_call>{{"arguments": {arguments}, "name": "f"}}</tool_call>'
    assert message(split([reply.encode()]))[2] == [("f", arguments)]


def test_a_special_token_is_a_delimiter_but_its_spelling_is_not():
    pieces = [b"<think>", b"a</th", b"ink>b", b"<pad>", b"</think>", b"c"]
    tokens = split(pieces, special={0, 3, 4})
    assert message(tokens) == ("c", "a</think>b", [])
    assert tokens[3].region == "markup"
    assert message(split(pieces, special={0, 4}, spelled_tokens_count=True))[1] == "a"


@pytest.mark.parametrize("included", [False, True])
def test_a_stop_string_cuts_the_reply_before_it_is_split(included):
    rules = StopRules(("STOP",), include_in_output=included)
    tokens = split([b"<think>a</think>\xe2", b"\x82\xac\xffS", b"TOP\xe2", b"x"], rules=rules)
    assert message(tokens) == ("€\ufffd" + "STOP" * included, "a", [])
    assert [token.region for token in tokens] == ["content"] * 2 + [ORDER[0 if included else 3]]


def test_a_call_without_a_closing_delimiter_ends_with_the_turn():
    fields = {"tool_calls": {"open": "[CALLS]", "content": "json"}, "content": {}}
    pieces = [b"[CALLS]", b'[{"name": "f"}, {"name": "g"}]', b"</s>"]
    tokens = split(pieces, fields, StopRules(token_ids=frozenset([2])), special={0, 2})
    assert message(tokens) == ("", "", [("f", "{}"), ("g", "{}")])
    assert [token.region for token in tokens] == ["markup", "tool_call", "markup"]


def test_a_pattern_that_matches_nothing_ends():
    fields = {"thinking": {"open_pattern": "x?", "close_pattern": "y?"}, "content": {}}
    assert len(split([b"ab", b"xcy", b"d"], fields)) == 3


def test_the_text_that_is_searched_grows_with_the_reply_and_no_faster(monkeypatch):
    searched, search = [], Scanner._search

    def counting(scanner, *arguments):
        searched.append(len(scanner._searched))
        return search(scanner, *arguments)

    monkeypatch.setattr(Scanner, "_search", counting)
    prefill = '<tool_call>{"name":"a"}</tool_call>' * 1000
    assert state_after(prefill, json.dumps(template(LITERAL))).text == ""
    assert sum(searched) < 20 * len(prefill)
    searched.clear()
    split([b"word "] * 4000, {"thinking": {"open_pattern": r"^(?=.*END)", "close": "END"}})
    assert sum(searched) < 20 * 5 * 4000
