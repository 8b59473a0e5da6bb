import pytest

from tests.api.dialects.support import PROMPT, best_ids, rows_for
from tests.support.http import assert_same, join_chunks
from tests.support.local import local_server
from tests.support.oracle import assert_close, distributions, token_logprobs

MESSAGES = [{"role": "user", "content": "Is the kettle on?"}]


def assert_prompt_logprobs(positions, model, ids, count):
    assert positions[0] is None
    for position, token, row in zip(
        positions[1:], ids[1:], distributions(model, ids)[:-1], strict=True
    ):
        expected = list(dict.fromkeys([token, *best_ids(row, count)]))
        assert list(position) == list(map(str, expected))
        assert_close([entry["logprob"] for entry in position.values()], row[expected])
        ranks = [int((row > row[other]).sum()) + 1 for other in expected]
        assert [entry["rank"] for entry in position.values()] == ranks


@pytest.mark.parametrize(("count", "echoed"), [(0, None), (3, None), (1, 5), (5, 1)])
def test_prompt_logprobs_on_completions(local, tiny_folder, tokenizer, count, echoed):
    ids = tokenizer(PROMPT).input_ids
    echo = {} if echoed is None else {"echo": True, "logprobs": echoed}
    reply = local.post("/v1/completions", prompt=PROMPT, prompt_logprobs=count, n=2, **echo)
    assert len(reply["choices"]) == 2
    for choice in reply["choices"]:
        assert_prompt_logprobs(choice["prompt_logprobs"], tiny_folder, ids, count)
        own = [at[str(i)] for at, i in zip(choice["prompt_logprobs"][1:], ids[1:], strict=True)]
        assert "".join(entry["decoded_token"] for entry in own) == " " + PROMPT
        if echoed is None:
            assert choice["logprobs"] is None
        else:
            sizes = {len(top) for top in choice["logprobs"]["top_logprobs"][1:]}
            assert sizes <= {echoed, echoed + 1}


def test_prompt_logprobs_of_a_single_token(local):
    assert local.complete([1], prompt_logprobs=2, max_tokens=1)["prompt_logprobs"] == [None]


def test_prompt_logprobs_and_ids_on_chat(local, tiny_folder, tokenizer):
    ids = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    fields = {"prompt_logprobs": 2, "return_token_ids": True, "logprobs": True, "max_tokens": 4}
    reply = local.post("/v1/chat/completions", messages=MESSAGES, seed=1, **fields)
    assert reply["prompt_token_ids"] == ids
    assert_prompt_logprobs(reply["prompt_logprobs"], tiny_folder, ids, 2)
    [choice] = reply["choices"]
    assert_close(
        [entry["logprob"] for entry in choice["logprobs"]["content"]],
        token_logprobs(tiny_folder, ids + choice["token_ids"])[len(ids) - 1 :],
    )


def test_token_ids_streamed_and_not(local, tiny_folder, tokenizer):
    ids = tokenizer(PROMPT).input_ids
    fields = {"prompt": PROMPT, "temperature": 0, "max_tokens": 6, "return_token_ids": True}
    [plain] = local.post("/v1/completions", **fields)["choices"]
    assert plain["prompt_token_ids"] == ids
    assert plain["token_ids"] == rows_for(tiny_folder, ids, plain["token_ids"]).argmax(1).tolist()
    for echo in (False, True):
        chunks = local.chunks("/v1/completions", echo=echo, **fields)
        sent = [chunk["choices"][0]["prompt_token_ids"] for chunk in chunks]
        assert sent == [ids] + [None] * (len(chunks) - 1)
        assert join_chunks(chunks)[0]["token_ids"] == plain["token_ids"]


def test_tokens_as_token_ids(local, tiny_folder, tokenizer):
    ids = tokenizer(PROMPT).input_ids
    fields = {"echo": True, "max_tokens": 0, "logprobs": 2, "return_tokens_as_token_ids": True}
    logprobs = local.complete(PROMPT, **fields)["logprobs"]
    assert logprobs["tokens"] == [f"token_id:{token}" for token in ids]
    rows = distributions(tiny_folder, ids)[:-1]
    for top, token, row in zip(logprobs["top_logprobs"][1:], ids[1:], rows, strict=True):
        assert_same(top, {f"token_id:{i}": float(row[i]) for i in [token, *best_ids(row, 2)]})


def test_named_ids_replace_the_best(local, tiny_folder):
    named = [400, 7, 300]
    fields = {"logprob_token_ids": named, "return_token_ids": True, "max_tokens": 3, "seed": 2}
    fields["return_tokens_as_token_ids"] = True
    choice = local.complete(PROMPT, logprobs=5, **fields)
    rows = rows_for(tiny_folder, choice["prompt_token_ids"], choice["token_ids"])
    tops = choice["logprobs"]["top_logprobs"]
    for top, token, row in zip(tops, choice["token_ids"], rows, strict=True):
        assert_same(top, {f"token_id:{i}": float(row[i]) for i in [token, *named]})

    reply = local.post("/v1/chat/completions", messages=MESSAGES, **fields)
    [choice] = reply["choices"]
    rows = rows_for(tiny_folder, reply["prompt_token_ids"], choice["token_ids"])
    for entry, row in zip(choice["logprobs"]["content"], rows, strict=True):
        assert [top["token"] for top in entry["top_logprobs"]] == [f"token_id:{i}" for i in named]
        assert_close([top["logprob"] for top in entry["top_logprobs"]], row[named])


def test_allowed_ids_restrict_the_draw_but_not_the_values(local, tiny_folder):
    allowed = [300, 310, 320]
    fields = {"temperature": 0, "max_tokens": 5, "logprobs": 0, "return_token_ids": True}
    choice = local.complete(PROMPT, allowed_token_ids=allowed, **fields)
    rows = rows_for(tiny_folder, choice["prompt_token_ids"], choice["token_ids"])[:, allowed]
    assert choice["token_ids"] == [allowed[place] for place in rows.argmax(1)]
    assert_close(choice["logprobs"]["token_logprobs"], rows.max(1))


@pytest.mark.parametrize("as_ids", [False, True])
@pytest.mark.parametrize(("keep", "kept"), [(5, 5), (-1, 256 - 6)])
def test_truncation_keeps_the_end(local, tiny_folder, tokenizer, as_ids, keep, kept):
    text = " ".join([PROMPT] * 100)
    ids = tokenizer(text).input_ids
    fields = {"max_tokens": 6, "echo": True, "logprobs": 0, "return_token_ids": True}
    choice = local.complete(ids if as_ids else text, truncate_prompt_tokens=keep, **fields)
    ids = ids[-kept:] if as_ids else ids[:1] + ids[1 - kept :]
    assert choice["prompt_token_ids"] == ids
    values = choice["logprobs"]["token_logprobs"]
    assert_close(values[1:kept], token_logprobs(tiny_folder, ids))


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt_logprobs": 1, "stream": True},
        {"prompt_logprobs": -1},
        {"prompt_logprobs": 257},
        {"logprob_token_ids": [512]},
        {"allowed_token_ids": []},
        {"allowed_token_ids": [-1]},
        {"truncate_prompt_tokens": 0},
        {"guided_choice": ["a"]},
        {"use_beam_search": True},
    ],
)
def test_refusals_name_the_field(local, fields):
    assert local.refusal("/v1/completions", prompt=PROMPT, **fields)["param"] == next(iter(fields))


@pytest.mark.parametrize(
    ("side", "kept"), [("right", [11, 12]), ("left", [14, 15]), (None, [14, 15])]
)
def test_truncation_side(local, side, kept):
    fields = {"truncate_prompt_tokens": 2, "truncation_side": side, "return_token_ids": True}
    assert local.complete([11, 12, 13, 14, 15], max_tokens=1, **fields)["prompt_token_ids"] == kept


def test_truncated_text_keeps_its_start_token(local, tokenizer):
    fields = {"truncate_prompt_tokens": 3, "return_token_ids": True, "echo": True, "logprobs": 0}
    choice = local.complete("Snow is white", max_tokens=0, **fields)
    assert tokenizer.convert_ids_to_tokens(choice["prompt_token_ids"]) == ["<s>", "▁is", "▁white"]


def test_absent_prompt_logprobs_are_null_unless_strict(local, tiny_folder):
    def replies(api):
        chat = api.post("/v1/chat/completions", messages=MESSAGES, max_tokens=1)
        return [chat, api.complete("yes", max_tokens=1)]

    assert [reply["prompt_logprobs"] for reply in replies(local)] == [None, None]
    with local_server(tiny_folder, strict_openai=True) as strict:
        assert not any("prompt_logprobs" in reply for reply in replies(strict))


@pytest.mark.parametrize(
    ("path", "asked"),
    [("/v1/completions", {"prompt": "yes"}), ("/v1/chat/completions", {"messages": MESSAGES})],
)
def test_continuous_usage(local, path, asked):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = local.chunks(path, max_tokens=9, ignore_eos=True, stream_options=options, **asked)
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert (counts, counts[-2:]) == (sorted(counts), [9, 9])
    assert len({chunk["usage"]["prompt_tokens"] for chunk in chunks}) == 1


def test_a_list_of_named_ids_for_each_position(local, tiny_folder):
    ids, lists = [1, 300, 301], [[], [5, 12], [13]]
    rows, fields = distributions(tiny_folder, ids), {"logprob_token_ids": lists, "max_tokens": 0}
    positions = local.complete(ids, prompt_logprobs=0, **fields)["prompt_logprobs"]
    fields |= {"echo": True, "logprobs": 0, "return_tokens_as_token_ids": True}
    echoed = local.complete(ids, **fields)["logprobs"]["top_logprobs"]
    for at in (1, 2):
        expected = [ids[at], *lists[at]]
        assert list(positions[at]) == list(map(str, expected))
        assert list(echoed[at]) == [f"token_id:{token}" for token in expected]
        assert_close([own["logprob"] for own in positions[at].values()], rows[at - 1, expected])
        assert_close(list(echoed[at].values()), rows[at - 1, expected])
    assert "3 lists" in local.refusal("/v1/completions", prompt=ids[:2], **fields)["message"]
