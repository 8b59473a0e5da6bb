"""Images on every route, against eager transformers with the checkpoint's own processor."""

import base64
from contextlib import ExitStack
from functools import cache

import numpy as np
import PIL.Image
import pytest

from logprobe_workers.text import pairs
from tests.support.http import join_chunks
from tests.support.local import local_server
from tests.support.oracle import assert_close
from tests.support.pictures import data_url, image_part, png_claiming, saved, user
from tests.support.seeing import SEEING, Seen, picture, seeing_folder, seeing_oracle

CHAT = "/v1/chat/completions"
WIDE, OTHER, TALL = picture(0), picture(1), picture(2, 16, 40)
ROLES = (
    "<|im_start|>{% for m in messages %}{{ m.role }}:{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for p in m.content %}{{ p.text or '<|image_pad|>' }}{% endfor %}{% endif %}"
    "{% endfor %}?"
)


@pytest.fixture(scope="module")
def serve():
    with ExitStack() as cleanup:

        @cache
        def serve(family, **options):
            entry = {"cache_slots": 2048, "rerank_tokens": ["n", "y"]} | options
            server = local_server(seeing_folder(family), model_settings=entry, max_images=3)
            return cleanup.enter_context(server)

        yield serve


@pytest.fixture(scope="module")
def api(serve):
    return serve("qwen3_vl")


@pytest.fixture(scope="module")
def oracle():
    return seeing_oracle("qwen3_vl")


def logprobs_after(oracle, seen, ids):
    rows = oracle.distributions(seen, ids)[len(seen.ids) - 1 : -1]
    return rows[np.arange(len(ids)), ids]


def logprobs_within(oracle, seen):
    """Each position's logprob, where it is neither the first nor an image's."""
    spans = {at for placed in seen.images for at in range(placed.start, placed.stop)}
    rows = oracle.distributions(seen)
    return {at: rows[at - 1, seen.ids[at]] for at in range(1, len(seen.ids)) if at not in spans}


def ids_of(oracle, text):
    return oracle.processor.tokenizer.encode(text, add_special_tokens=False)


def plain(oracle):
    """The fields of a greedy reply that the oracle can take."""
    banned = {oracle.model.config.image_token_id: -100}
    return {"temperature": 0, "ignore_eos": True, "logit_bias": banned}


def turn(role, *parts):
    """A message in transformers' form."""
    content = [
        {"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x}
        for x in parts
    ]
    return {"role": role, "content": content}


@pytest.mark.parametrize("family", SEEING)
def test_chat_has_the_processor_s_prompt_and_the_model_s_numbers(serve, family):
    api, oracle = serve(family), seeing_oracle(family)
    for parts in [(WIDE, "Snow?"), (OTHER, "Snow?"), ("The owl", TALL, " and ", WIDE)]:
        fields = {"messages": [user(*parts)], "max_tokens": 4, "logprobs": True} | plain(oracle)
        reply = api.post(CHAT, **fields, return_token_ids=True, prompt_logprobs=0)
        seen, [choice] = oracle.ask(*parts), reply["choices"]
        assert reply["prompt_token_ids"] == seen.ids.tolist()
        assert reply["usage"]["prompt_tokens"] == len(reply["prompt_logprobs"]) == len(seen.ids)
        generated = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        assert_close(generated, logprobs_after(oracle, seen, choice["token_ids"]))
        given = {at: row for at, row in enumerate(reply["prompt_logprobs"]) if row is not None}
        expected = logprobs_within(oracle, seen)
        assert given.keys() == expected.keys()
        own = [row[str(seen.ids[at])]["logprob"] for at, row in given.items()]
        assert_close(own, list(expected.values()))
    [streamed] = join_chunks(api.chunks(CHAT, **fields, return_token_ids=True))
    assert streamed["token_ids"] == choice["token_ids"]
    assert api.post("/tokenize", messages=fields["messages"])["tokens"] == seen.ids.tolist()


@pytest.mark.parametrize("family", SEEING)
def test_choices_compute_an_image_once_for_all_its_questions(serve, family):
    api, oracle = serve(family), seeing_oracle(family)
    asked = [(picture(seed), text) for text in ("Snow?", "Coal?") for seed in (10, 11)]
    items = [{"messages": [user(*parts)]} for parts in [*asked, ("Snow?",)]]
    before = api.workers.engine.stats.encoded_images
    reply = api.post("/v1/choices", items=items, choices=["white", "black owl"], token_details=True)
    assert api.workers.engine.stats.encoded_images - before == 2
    tokens = 0
    for parts, result in zip([*asked, ("Snow?",)], reply["data"], strict=True):
        tokens += len((seen := oracle.ask(*parts)).ids)
        for choice in result["choices"]:
            ids = [entry["id"] for entry in choice["tokens"]]
            assert oracle.processor.tokenizer.decode(ids).strip() == choice["text"]
            assert_close(choice["logprob"], logprobs_after(oracle, seen, ids).sum())
            tokens += len(ids)
    assert reply["usage"]["prompt_tokens"] == tokens


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl"])
def test_logprobs_has_no_rows_for_an_image(serve, family):
    api, oracle = serve(family), seeing_oracle(family)
    messages = [user("The owl", WIDE, "Snow?"), {"role": "assistant", "content": "white"}]
    turns = [turn("user", "The owl", WIDE, "Snow?"), turn("assistant", "white")]
    seen = oracle.prompt(turns, add_generation_prompt=False)
    expected = logprobs_within(oracle, seen)
    del expected[len(seen.ids) - 1]  # the newline after the turn's end
    inside, reply_start = seen.images[0].start + 1, len(oracle.ask("The owl", WIDE, "Snow?").ids)
    sequences = [
        {"messages": messages, "start": 1, "watch_ids": [[at] for at in expected]},
        {"ids": [5]},
        {"messages": messages, "start": inside},
        {"messages": messages},
    ]
    reply = api.post("/v1/logprobs", sequences=sequences, top_k=1)
    rows = [[at for at in expected if at >= start] for start in (1, 999, inside, reply_start)]
    assert reply["offsets"] == np.cumsum([0, *map(len, rows)]).tolist()
    positions = [at for own in rows for at in own]
    assert reply["positions"] == positions
    assert reply["ids"] == seen.ids[positions].tolist()
    assert_close(reply["logprobs"], [expected[at] for at in positions])
    distributions = oracle.distributions(seen)
    assert_close(np.ravel(reply["top_logprobs"]), distributions[np.add(positions, -1)].max(1))
    assert_close(reply["watched_logprobs"], [distributions[at - 1, at] for at in expected])
    assert len(reply["watched_offsets"]) == len(positions) + 1


def test_decisions_responses_and_rollouts_see(api, oracle):
    content = [{"type": "input_image", "image_url": data_url(WIDE), "detail": "auto"}]
    asked = [{"role": "user", "content": content}]
    question = {"type": "predicate", "instructions": "Snow?"}
    [answer] = api.post("/v1/decisions", input=asked, questions=[question])["answers"]
    seen = oracle.ask(WIDE, "\n\nSnow?\nAnswer with exactly one of these options:\n- Yes\n- No")
    yes, no = (
        logprobs_after(oracle, seen, ids_of(oracle, f"{text}<|im_end|>")).sum()
        for text in ("Yes", "No")
    )
    assert_close(np.log(answer["probability"]), yes - np.logaddexp(yes, no))

    prompts = [{"messages": [user(WIDE)]}, {"messages": [user("Snow?")]}]
    samples = api.post("/v1/rollouts", prompts=prompts, max_tokens=2, **plain(oracle))["samples"]
    for parts, sample in zip([WIDE, "Snow?"], samples, strict=True):
        assert_close(sample["logprobs"], logprobs_after(oracle, oracle.ask(parts), sample["ids"]))

    fields = {"include": ["message.output_text.logprobs"], "max_output_tokens": 1, "temperature": 0}
    response = api.post("/v1/responses", input=asked, **fields)
    [entry] = response["output"][0]["content"][0]["logprobs"]
    assert_close(entry["logprob"], oracle.distributions(oracle.ask(WIDE))[-1].max())
    assert response["usage"]["input_tokens"] == len(oracle.ask(WIDE).ids)


def log_odds(oracle, seen):
    no, yes = oracle.distributions(seen)[-1, [*ids_of(oracle, "n"), *ids_of(oracle, "y")]]
    return yes - no


def test_a_rerank_s_document_may_be_an_image(api, oracle):
    shown = [(WIDE,), (TALL, "Coal"), ("Coal", WIDE), (OTHER,), ("Coal",)]
    documents = [{"image": data_url(WIDE)}, {"image": data_url(TALL), "text": "Coal"}]
    documents += [{"content": user("Coal", WIDE)["content"]}, image_part(OTHER), "Coal"]
    fields = {"query": "Snow", "instruction": "Is", "use_activation": False}
    results = api.post("/v1/rerank", documents=documents, **fields)["results"]
    results.sort(key=lambda result: result["index"])
    system = turn("system", pairs._SYSTEM)
    for parts, result in zip(shown, results, strict=True):
        asked = turn("user", "<Instruct>: Is\n<Query>: Snow\n<Document>: ", *parts)
        assert_close(result["relevance_score"], log_odds(oracle, oracle.prompt([system, asked])))
        assert result["document"] == {"text": "Coal" if "Coal" in parts else ""}
    error = api.refusal("/v1/rerank", documents=image_part(WIDE), max_tokens_per_doc=5, **fields)
    assert (error["param"], "never cut" in error["message"]) == ("documents[0]", True)
    error = api.refusal("/v1/rerank", query=image_part(WIDE), documents=["Coal"])
    assert error["param"] == "query"


def test_a_rerank_template_gets_the_image_as_a_part(serve, oracle):
    api = serve("qwen3_vl", rerank_template=ROLES)
    fields = {"queries": "Snow", "documents": image_part(WIDE), "use_activation": False}
    [result] = api.post("/v1/score", **fields)["data"]
    text = "<|im_start|>query:Snowdocument:<|image_pad|>?"
    inputs = oracle.processor([WIDE], text, return_tensors="pt")
    assert_close(result["score"], log_odds(oracle, Seen(inputs["input_ids"][0], (), inputs)))


def numbers(api, *parts, **fields):
    reply = api.post("/v1/choices", messages=[user(*parts)], choices=["white", "black"], **fields)
    return [choice["logprob"] for choice in reply["data"][0]["choices"]]


def test_pictures_as_people_have_them_give_the_clean_picture_s_numbers(api):
    # JPEG keeps flat blocks of 8 x 8 pixels exactly, if it need not convert their colours.
    blocks = np.array(picture(3, 4, 3)).repeat(8, 0).repeat(8, 1)
    blocks[:8, :8] = 255
    clean, hollow = PIL.Image.fromarray(blocks), np.dstack([blocks, np.full((24, 32), 255, "u1")])
    hollow[:8, :8] = 0
    (exif := PIL.Image.Exif())[0x0112] = 6
    files = [
        saved(clean.rotate(90, expand=True), "JPEG", exif=exif, quality=100, keep_rgb=True),
        saved(PIL.Image.fromarray(hollow)),
        saved(clean.convert("CMYK"), "JPEG", quality=100),
        saved(clean.quantize(), "GIF"),
    ]
    expected, before = numbers(api, clean), api.workers.engine.stats.encoded_images
    assert [numbers(api, data) for data in files] == [expected] * 4
    assert api.workers.engine.stats.encoded_images == before
    assert numbers(api, clean.rotate(180)) != expected


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl", "gemma3"])
def test_a_spelled_placeholder_never_takes_an_image_s_place(serve, family):
    api, oracle = serve(family), seeing_oracle(family)
    tokenizer, placeholder = oracle.processor.tokenizer, oracle.model.config.image_token_id
    alone = oracle.ask(WIDE)
    for name in dict.fromkeys([oracle.processor.image_token, tokenizer.decode(placeholder)]):
        messages = [user(name, WIDE, name)]
        ids = api.post("/tokenize", messages=messages)["tokens"]
        assert ids.count(placeholder) == len(alone.images[0].positions)
        assert tokenizer.decode(ids).count(name) == tokenizer.decode(alone.ids).count(name) + 2
        error = api.refusal(CHAT, messages=messages, special_tokens_as_text=False)
        assert (error["param"], f"spells {name}" in error["message"]) == ("messages", True)
    # Given as ids, the same prompt has no image, even while the image's own is cached.
    numbers(api, WIDE)
    reply = api.post("/v1/logprobs", sequences=[{"ids": alone.ids.tolist()}])
    blind = Seen(alone.ids, (), {"input_ids": alone.inputs["input_ids"]})
    assert_close(reply["logprobs"], list(logprobs_within(oracle, blind).values()))


def test_base64_may_be_wrapped_or_unpadded_and_a_detail_is_said_to_be_ignored(api):
    data, expected = saved(WIDE) + b"\0" * ((1 - len(saved(WIDE))) % 3), numbers(api, WIDE)
    for payload in (base64.encodebytes(data), base64.urlsafe_b64encode(data).rstrip(b"=")):
        image = {"url": f"DATA:;charset=x;base64,{payload.decode()}", "detail": "low"}
        messages = [{"role": "user", "content": [{"type": "image_url", "image_url": image}]}]
        response = api.send("/v1/choices", messages=messages, choices=["white"])
        assert response.json()["data"][0]["choices"][0]["logprob"] == expected[0]
        assert response.headers["x-ignored-fields"] == "messages.content.image_url.detail"


def on_every_route(url):
    """Each route's path, its fields with this image, and the image's `param`."""
    part = {"type": "image_url", "image_url": {"url": url}}
    asked = [{"role": "user", "content": [{"type": "text", "text": "Snow?"}, part]}]
    given = [{"role": "user", "content": [{"type": "input_image", "image_url": url}]}]
    inner, question = "messages[0].content[1]", {"type": "predicate", "instructions": "Snow?"}
    replied = [*asked, {"role": "assistant", "content": "white"}]
    yield CHAT, {"messages": asked, "stream": True}, inner
    yield "/tokenize", {"messages": asked}, inner
    yield "/v1/choices", {"items": [{"messages": asked}], "choices": ["a"]}, f"items[0].{inner}"
    yield "/v1/logprobs", {"sequences": [{"messages": replied}]}, f"sequences[0].{inner}"
    yield "/v1/rollouts", {"prompts": [{"messages": asked}]}, f"prompts[0].{inner}"
    yield "/v1/decisions", {"input": given, "questions": [question]}, "input[0].content[0]"
    yield "/v1/responses", {"input": given}, "input[0].content[0]"
    yield "/v1/rerank", {"query": "a", "documents": ["b", {"image": url}]}, "documents[1]"


@pytest.mark.parametrize(
    ("url", "code", "words"),
    [
        ("http://127.0.0.1:1/cat.png", "invalid_image", "fetches no URL"),
        ("cat.png", "invalid_image", "reads no path"),
        (5, "invalid_image", "data:image/png;base64,"),
        ("data:image/png;base64,A", "invalid_image", "broken base64"),
        (data_url(b"<svg/>"), "invalid_image", "no PNG, JPEG, WebP or GIF"),
        (data_url(saved(WIDE)[:999]), "invalid_image", "cut or broken"),
        (data_url(picture(0, 201, 1)), "invalid_image", "aspect ratio"),
        (data_url(png_claiming(40_000, 25_000)), "image_too_large", "limit is 50000000"),
    ],
    ids=["URL", "path", "number", "base64", "SVG", "cut", "thin", "a billion pixels"],
)
def test_a_bad_image_is_refused_by_the_name_of_its_part(api, url, code, words):
    for path, fields, param in on_every_route(url):
        error = api.refusal(path, **fields)
        assert (error["param"], error["code"]) == (param, code)
        assert words in error["message"]


def test_a_model_says_whether_it_can_see(api, local):
    cards = [own.http.get("/v1/models").json()["data"][0] for own in (api, local)]
    reason = "it has no vision tower"
    assert [(c["vision"], c["vision_reason"]) for c in cards] == [(True, None), (False, reason)]
    assert api.http.get("/props").json()["modalities"]["vision"]
    for path, fields, param in on_every_route(data_url(WIDE)):
        error = local.refusal(path, **fields)
        assert (error["param"], error["code"]) == (param, "model_cannot_see")
        assert reason in error["message"]


def test_the_limits_on_images(api):
    error = api.refusal(CHAT, messages=[user(WIDE, WIDE), user("a", WIDE, WIDE)])
    assert (error["param"], error["code"]) == ("messages[1].content[2]", "too_many_images")
    items = [{"messages": [user(picture(seed))]} for seed in (0, 1, 2, 0, 1, 3)]
    assert len(api.post("/v1/choices", items=items[:5], choices=["a"])["data"]) == 5
    error = api.refusal("/v1/choices", items=items, choices=["a"])
    assert error["param"] == "items[5].messages[0].content[0]"

    words = "." * (256 - api.post("/tokenize", messages=[user("")])["count"] - 5)
    assert api.chat(words, max_tokens=1)
    assert api.refusal(CHAT, messages=[user(WIDE, words)])["code"] == "context_length_exceeded"
    assert api.post(CHAT, messages=[user(WIDE)], truncate_prompt_tokens=99, max_tokens=1)
    error = api.refusal(CHAT, messages=[user(WIDE)], truncate_prompt_tokens=9)
    assert error["param"] == "truncate_prompt_tokens"

    for path, role in (("/apply-template", "user"), (CHAT, "system"), (CHAT, "assistant")):
        error = api.refusal(path, messages=[user(WIDE) | {"role": role}])
        assert error["param"] == "messages[0].content[0]"
