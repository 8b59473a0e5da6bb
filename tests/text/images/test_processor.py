"""The checkpoint's own processor and template, in the tokenizer service."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from transformers.models.smolvlm import processing_smolvlm

from logprobe_workers.checkpoints.checkpoint import open_checkpoint
from logprobe_workers.messages.errors import RequestError
from logprobe_workers.messages.images import CannotSeeError, ImageFile
from logprobe_workers.messages.options import ModelOptions
from logprobe_workers.text.chat.conversation import IMAGE_MARK, Conversation
from logprobe_workers.text.images.processor import ImageProcessor
from logprobe_workers.text.requests import EncodeRequest
from logprobe_workers.text.service import TextService
from tests.support.models import sentencepiece_tokenizer
from tests.support.pictures import saved
from tests.support.seeing import picture, seeing_folder, seeing_oracle

FILE = ImageFile(b"0", saved(picture(0)), "part")
ASKED = Conversation(({"role": "user", "content": f"{IMAGE_MARK}Snow?"},), images=(FILE,))
PARTS = "{% for p in m.content %}{{ p.text or '<|image_pad|>' }}{% endfor %}"


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(seeing_folder("smolvlm"), tmp_path / "model"))


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def service(folder, **options):
    return TextService(ModelOptions(model=str(folder), **options))


def encoded(text, conversation=ASKED):
    request = EncodeRequest((conversation,), ("messages",), 10**6, False, as_text=True)
    return text.encode(request)[0]


def test_a_processor_that_wants_videos_gives_its_own_ids_and_pixels(folder, monkeypatch):
    edit(folder / "config.json", model_type="smolvlm")
    edit(folder / "preprocessor_config.json", image_processor_type="SmolVLMImageProcessor")
    prompt = encoded(text := service(folder))
    monkeypatch.setattr(processing_smolvlm, "num2words", str)
    kind, parts = processing_smolvlm.SmolVLMProcessor, seeing_oracle("smolvlm").processor
    monkeypatch.setattr(kind, "check_argument_for_proper_class", lambda *_: None)
    own = kind(parts.image_processor, parts.tokenizer, None, image_seq_len=4)
    expected = own([picture(0)], "<|im_start|>User:<image>Snow?<end_of_utterance>\nAssistant:")
    assert [prompt.ids.tolist()] == expected["input_ids"]
    [placed] = prompt.images
    assert not placed.image.inputs  # the ingress gets no pixels
    inputs = text.with_inputs(placed.image).inputs
    assert inputs.keys() == {"pixel_values", "pixel_attention_mask"}
    assert all(np.array_equal(values, expected[name]) for name, values in inputs.items())


def test_the_service_needs_neither_torch_nor_torchvision():
    code = (
        "import sys\n"
        "from logprobe_workers.deployments.tokenizer_service import *\n"
        f"service = TokenizerService(ModelOptions(model={seeing_folder('qwen3_vl')!r}))\n"
        "assert asyncio.run(service.describe()).cannot_see_because is None\n"
        "assert not sys.modules.keys() & {'torch', 'torchvision'}"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_processor_s_files_belong_to_the_identity_and_no_other_s_pixels_are_given(folder):
    [placed] = encoded(before := service(folder)).images
    edit(folder / "preprocessor_config.json", image_mean=[0.4] * 3)
    after = service(folder)
    with pytest.raises(RequestError, match="being replaced"):
        after.with_inputs(placed.image)
    edit(folder / "processor_config.json", image_seq_len=5)
    assert len({text.info.identity for text in (before, after, service(folder))}) == 3


def test_images_get_the_processor_s_template_and_text_keeps_the_tokenizer_s(folder):
    for_text = "{{ tools }}{% for m in messages %}{{ m.role + m.content }}{% endfor %}"
    edit(folder / "tokenizer_config.json", chat_template=for_text)
    text = service(folder)
    assert np.array_equal(encoded(text).ids, seeing_oracle("smolvlm").ask(picture(0), "Snow?").ids)
    assert text.info.vocabulary.decode(encoded(text, ASKED.without_images()).ids).endswith("Snow?")
    tools = ({"type": "function", "function": {"name": "f"}},)
    with pytest.raises(RequestError, match="would drop the tools"):
        encoded(text, Conversation(ASKED.messages, tools=tools, images=ASKED.images))


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{% for m in messages %}" + PARTS + "{% endfor %}", "begins with an image"),
        ("-{% for m in messages | reverse %}" + PARTS + "{% endfor %}", "would reorder"),
        (
            "-{% for m in messages %}{% set last = loop.last %}{% for p in m.content %}"
            "{{ p.text or '<|image_pad|>' * last }}{% endfor %}{% endfor %}",
            "would show 1 of them",
        ),
    ],
    ids=["first", "reordered", "dropped"],
)
def test_an_image_that_the_template_would_misplace_is_refused(template, words):
    twice = Conversation(ASKED.messages * 2, images=ASKED.images * 2)
    with pytest.raises(RequestError, match=words):
        encoded(service(seeing_folder("qwen3_vl"), chat_template=template), twice)


def test_a_model_that_cannot_see_says_why(folder):
    def reason(**options):
        return service(folder, **options).info.cannot_see_because

    assert reason() is None
    assert "no chat template that shows" in reason(chat_template="{{ messages[0].content }}")
    edit(folder / "config.json", image_token_id=7)
    assert "the config's token" in reason()
    edit(folder / "preprocessor_config.json", image_mean=[0.5, 0.5])
    assert "its processor cannot be used (ValueError" in reason()
    for path in folder.glob("*processor_config.json"):
        path.unlink()
    assert reason() == "it has no preprocessor_config.json"


def test_a_processor_adds_no_token_to_the_tokenizer(folder):
    checkpoint = open_checkpoint(ModelOptions(model=str(folder)), weights=False)
    before = (tokenizer := sentencepiece_tokenizer()).get_vocab()
    with pytest.raises(CannotSeeError):
        ImageProcessor(checkpoint, tokenizer)
    assert tokenizer.get_vocab() == before
