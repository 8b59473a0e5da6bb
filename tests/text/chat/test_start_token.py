import pytest

from logprobe_workers.messages.options import ModelOptions
from logprobe_workers.text.requests import EncodeRequest
from logprobe_workers.text.service import TextService
from tests.support.models import sentencepiece_tokenizer, tiny_model
from tests.support.templates import TURN_TOKENS

OPENS_THE_CHAT = "<|turn|>{% for m in messages %}{{m.role}}: {{m.content}}\n{% endfor %}"


def start_of(service):
    [empty] = service.encode(EncodeRequest(("",), ("prompt",), 100))
    assert empty.ids.tolist() == [service.info.start_id]
    return service.info.start_token


@pytest.mark.parametrize("kind", ["smol", "gpt2"])
def test_real_models_start_from_the_document_separator(service_for, kind):
    assert start_of(service_for(kind)) == "<|endoftext|>"


@pytest.mark.parametrize(
    ("bos", "is_added", "template", "expected"),
    [
        ("<|turn|>", False, TURN_TOKENS, "<|endoftext|>"),
        (None, False, TURN_TOKENS, "<|endoftext|>"),  # as Qwen's, whose EOS ends a turn
        ("<|turn|>", True, TURN_TOKENS, "<|turn|>"),
        ("<|turn|>", False, OPENS_THE_CHAT, "<|turn|>"),  # as DeepSeek's
        ("<|turn|>", False, None, "<|turn|>"),
        ("<|im_start|>", False, None, "<|endoftext|>"),
        ("<s>", False, TURN_TOKENS.replace("<|turn|>", "<s>"), "<s>"),
    ],
)
def test_a_token_that_marks_turns_gives_way(tmp_path, bos, is_added, template, expected):
    tokenizer = sentencepiece_tokenizer()
    names = ["<|turn|>", "<|end|>", "<|im_start|>", "<|endoftext|>"]
    tokenizer.add_tokens(names, special_tokens=True)
    tokenizer.bos_token, tokenizer.eos_token, tokenizer.chat_template = bos, "<|end|>", template
    tokenizer.add_bos_token = is_added
    tokenizer.save_pretrained(tmp_path)
    tiny_model().config.save_pretrained(tmp_path)
    assert start_of(TextService(ModelOptions(model=str(tmp_path)))) == expected
