"""Tokenizers as checkpoints really hold them."""

import json
import shutil
from pathlib import Path

import mistral_common
import pytest
import sentencepiece

from logprobe_workers.messages.options import ModelOptions
from logprobe_workers.text.chat.conversation import Conversation
from logprobe_workers.text.requests import EncodeRequest
from logprobe_workers.text.service import TextService
from tests.support.models import CORPUS, GPT2, save_tiny_model, tiny_model
from tests.support.oracle import hf_tokenizer
from tests.support.templates import PARTS_ONLY, QUESTION

TEXT = "The wren sings  at café"


def encoded(folder, source=TEXT):
    service = TextService(ModelOptions(model=str(folder)))
    request = EncodeRequest((source,), ("prompt",), 100, special_tokens=False)
    ids = service.encode(request)[0].ids.tolist()
    return ids, service.info.vocabulary.join(ids).decode()


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_template_only_in_the_processor_s_file(tmp_path):
    save_tiny_model(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": PARTS_ONLY}))
    assert encoded(tmp_path, Conversation((QUESTION,)))[1] == " user:Name a bird;"


def test_only_a_sentencepiece_model(tmp_path):
    tiny_model().config.save_pretrained(tmp_path)
    with (tmp_path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(CORPUS),
            model_writer=file,
            model_type="bpe",
            vocab_size=350,
            byte_fallback=True,
            remove_extra_whitespaces=False,
            normalization_rule_name="identity",
            minloglevel=2,
        )
    own = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    assert encoded(tmp_path) == (own.encode(TEXT), f" {TEXT}")


def test_tekken_beside_the_usual_file(tmp_path):
    expected = encoded(save_tiny_model(tmp_path, "mistral", num_key_value_heads=2))
    tekken = min(Path(mistral_common.__file__).parent.glob("data/tekken*.json"))
    shutil.copy(tekken, tmp_path / "tekken.json")
    assert encoded(tmp_path) == expected


def test_a_byte_level_tokenizer_under_llama_s_name(tmp_path):
    tiny_model(vocab_size=50257).config.save_pretrained(tmp_path)
    hf_tokenizer(GPT2).save_pretrained(tmp_path)
    edit(tmp_path / "tokenizer_config.json", tokenizer_class="LlamaTokenizer")
    assert encoded(tmp_path) == (hf_tokenizer(GPT2).encode(TEXT), TEXT)


@pytest.mark.parametrize("direction", ["Left", "Right"])
def test_saved_padding_changes_nothing(tmp_path, direction):
    options = ModelOptions(model=save_tiny_model(tmp_path))
    expected = TextService(options).info.vocabulary
    padding = {"strategy": {"Fixed": 16}, "direction": direction, "pad_to_multiple_of": None}
    padding |= {"pad_id": 0, "pad_type_id": 0, "pad_token": "<unk>"}
    edit(tmp_path / "tokenizer.json", padding=padding)
    assert TextService(options).info.vocabulary.adds_leading_space == expected.adds_leading_space
    assert encoded(tmp_path)[1] == f" {TEXT}"
