"""Images in the client's methods, against eager transformers with the checkpoint's processor."""

import base64
import io
import re

import numpy as np
import pandas as pd
import PIL.Image
import pytest

import logprobe
from logprobe.scoring.images import image_part
from logprobe.transport.images import data_url
from logprobe_workers.messages.images import ImageFile
from logprobe_workers.text.images.decoding import decode
from tests.support import pictures
from tests.support.oracle import assert_close
from tests.support.pictures import saved
from tests.support.seeing import picture, seeing_folder, seeing_oracle

FAMILY = "qwen3_vl"
FIRST, SECOND = picture(0), picture(1)
CHOICES = ["white", "black"]


@pytest.fixture(scope="module")
def model():
    options = {"device": "cpu", "cache_slots": 2048, "threads": 1, "rerank_tokens": ["n", "y"]}
    with logprobe.load(seeing_folder(FAMILY), **options) as model:
        yield model


@pytest.fixture
def path(tmp_path):
    FIRST.save(file := tmp_path / "snow é.png")
    return file


def following(ids, *parts):
    """The logprobs of ids that begin the reply to a message of texts and images."""
    seen = seeing_oracle(FAMILY).ask(*parts)
    rows = seeing_oracle(FAMILY).distributions(seen, ids)[len(seen.ids) - 1 : -1]
    return rows[np.arange(len(ids)), ids]


def choices_after(*parts):
    encode = seeing_oracle(FAMILY).processor.tokenizer.encode
    return np.array([following(encode(text), *parts).sum() for text in CHOICES])


def test_every_form_of_an_image_gives_its_numbers(model, path):
    data = path.read_bytes()
    forms = [path, str(path), data, FIRST, pictures.data_url(data), {"bytes": data, "path": "gone"}]
    answers = model.choose("Snow is", CHOICES, image=forms)
    FIRST.save(buffer := io.BytesIO(), "PNG")
    answers += model.choose(["Snow is"], CHOICES, image=buffer)
    parts = [path, {"type": "image", "image": FIRST}, {"type": "image", "path": str(path)}]
    parts.append({"type": "image_url", "image_url": {"url": str(path)}})
    answers += model.choose([[{"role": "user", "content": [x, "Snow is"]}] for x in parts], CHOICES)
    assert_close([answer.logprobs for answer in answers], [choices_after(FIRST, "Snow is")] * 11)


def test_images_are_paired_with_prompts_or_shared(model):
    images = pd.Series([SECOND, [FIRST, SECOND]], [8, 3], dtype=object)
    paired = model.choose(["Snow is", "coal"], CHOICES, image=images)
    assert paired.to_frame().index.tolist() == [8, 3]
    assert_close(paired[1].logprobs, choices_after(FIRST, SECOND, "coal"))
    shared = model.choose(["coal", "Snow is"], CHOICES, image=SECOND)
    assert_close([shared[1].logprobs, paired[0].logprobs], [choices_after(SECOND, "Snow is")] * 2)


def test_calibration_takes_the_image_s_place(model):
    answer = model.choose("Snow is", CHOICES, image=FIRST, calibrate="N/A")
    white, black = choices_after(FIRST, "Snow is") - choices_after("N/A\nSnow is")
    assert_close(np.log(answer.probs["white"] / answer.probs["black"]), white - black)


def test_generating_extracting_and_scoring_see_the_image(model, path):
    allowed = {"allowed_token_ids": [10, 11, 12], "max_tokens": 2, "seed": 0}
    samples = model.generate("Snow is", image=[path, SECOND], **allowed)
    for sample, image in zip(samples, (FIRST, SECOND), strict=True):
        assert_close(sample.logprobs, following(sample.ids, image, "Snow is"))

    digit = model.extract("Snow is", {"enum": [1, 2]}, image=path).fields["value"]
    ids = seeing_oracle(FAMILY).processor.tokenizer.encode("12")
    chances = np.exp([following([id], FIRST, "Snow is")[0] for id in ids])
    assert digit.value == 1 + chances.argmax()
    assert_close(digit.share, chances.max() / chances.sum())

    chat = [{"role": "user", "content": [path, "Snow is"]}, {"role": "assistant", "content": "a"}]
    [turn] = model.score_chat(chat).turns
    assert_close(turn.logprobs, following(turn.ids, FIRST, "Snow is"))


def test_a_document_may_be_an_image(model, path):
    ranked = model.rerank("Snow", [path, "coal", SECOND, FIRST], return_prompts=True)
    odds = {result.index: result.log_odds for result in ranked}
    [first] = [result for result in ranked if result.document == path]
    oracle = seeing_oracle(FAMILY)
    text = re.sub(r"(<\|image_pad\|>)+", r"\1", first.prompt)
    inputs = oracle.processor([FIRST], text, return_tensors="pt")
    row = oracle.model(**inputs).logits[0, -1].detach()
    no, yes = row[oracle.processor.tokenizer.convert_tokens_to_ids(["n", "y"])]
    assert_close([odds[0], odds[3]], [yes - no] * 2)
    assert abs(odds[2] - odds[0]) > 0.01
    with pytest.warns(UserWarning, match="ranked as text"):
        model.rerank("Snow", [str(path)], max_tokens_per_doc=3)


def test_a_long_list_stays_within_a_request_s_limit_on_images(model, monkeypatch):
    counts, post = [], model._connection.post

    def count(path, **fields):
        counts.append(len(fields["items"]))
        return post(path, **fields)

    monkeypatch.setattr(model._connection, "post", count)
    model.choose("a", CHOICES, image=[picture(seed, 16, 16) for seed in range(17)])
    assert sorted(counts) == [1, 8, 8]


@pytest.mark.parametrize(
    ("kind", "mode"),
    [("JPEG", "RGB"), ("JPEG", "CMYK"), ("PNG", "RGBA"), ("PNG", "I;16"), ("GIF", "P")],
)
def test_a_pil_image_is_seen_as_its_file_is(kind, mode):
    image, tags = FIRST.convert("L" if mode == "I;16" else mode), PIL.Image.Exif()
    tags[0x0112] = 6  # a phone held upright
    if mode == "RGBA":
        image.putalpha(SECOND.convert("L"))
    elif mode == "I;16":
        image = PIL.Image.fromarray(np.array(image, np.uint16) * 257)
    data = saved(image, kind, **{"transparency": 3} if kind == "GIF" else {"exif": tags})
    url = data_url(image_part(PIL.Image.open(io.BytesIO(data)))["image_url"]["url"])
    sent, own = (decode(ImageFile(b"", x, "")) for x in (base64.b64decode(url.split(",")[1]), data))
    assert own.size == ((32, 24) if kind == "GIF" else (24, 32))
    assert np.array_equal(sent, own)


def test_bad_images_are_named(model, path, tmp_path):
    (tmp_path / "notes.png").write_text("Snow is white.")
    with PIL.Image.open(path) as unloaded, path.open("rb") as closed:
        pass
    causes = {
        "was closed before it was loaded": unloaded,
        "Cannot read the image: I/O operation on closed file": closed,
        "`image[1]`: Cannot read the image": tmp_path / "absent.png",
        "notes.png' is not a PNG, JPEG, WebP or GIF": tmp_path / "notes.png",
        "address is not fetched": "https://wren.invalid/a.png",
        "The image is missing": None,
        "not int": 3,
        "cut or broken": path.read_bytes()[:-200],
        "Cannot encode the image": PIL.Image.open(io.BytesIO(path.read_bytes()[:-200])),
    }
    for cause, image in causes.items():
        with pytest.raises(logprobe.InputError, match=re.escape(cause)):
            model.choose("a", CHOICES, image=[path, image])
    with pytest.raises(logprobe.InputError, match="give that as `image`"):
        model.choose([path], CHOICES)
    with pytest.raises(logprobe.InputError, match="not with ids"):
        model.generate([4, 5], image=path)
