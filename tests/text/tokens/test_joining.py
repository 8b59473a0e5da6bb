import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from logprobe_workers.messages.errors import RequestError
from logprobe_workers.text.chat.conversation import Conversation
from logprobe_workers.text.requests import EncodeChoicesRequest, QuestionText
from tests.support.models import GPT2
from tests.support.oracle import hf_tokenizer


def join(service, prompt, *choices, **fields):
    [joined] = service.encode_choices(
        EncodeChoicesRequest((QuestionText(prompt, choices),), 10**6, **fields)
    )
    ids = [choice.tolist() for choice in joined.question.choices]
    return joined.question.context.tolist(), ids, joined.prompt_tail


@pytest.mark.parametrize(
    ("prompt", "choices", "context", "tail"),
    [
        ("Snow is", [" white", " black"], "Snow is", ""),
        ("Snow is ", ["white", "black"], "Snow is", " "),
        ("I planted a pe", ["ar", " tree"], "I planted a", " pe"),
        ("a\n\n", ["b", "c"], "a\n\n", ""),
        ("Th", ["e", "is"], "<|endoftext|>", "Th"),
        ("", ["Yes"], "<|endoftext|>", ""),
    ],
)
def test_scoring_begins_at_the_last_common_boundary(service_for, prompt, choices, context, tail):
    ids, continuations, moved = join(service_for("gpt2"), prompt, *choices)
    decode = hf_tokenizer(GPT2).decode
    assert (decode(ids), moved) == (context, tail)
    assert [decode(choice) for choice in continuations] == [tail + choice for choice in choices]


_FRAGMENTS = st.lists(st.sampled_from([*"aey \n.1é🦉", " the", "pear", "  ", "'s"]), min_size=1)


@pytest.mark.parametrize("kind", ["gpt2", "smol", "sentencepiece"])
@given(
    st.sampled_from(["So: ", "The owl, the pear. " * 22, "So " + "e" * 230, "So " + "12" * 90]),
    _FRAGMENTS.map(lambda parts: "".join(parts[:4])),
    st.lists(_FRAGMENTS.map(lambda parts: "".join(parts[:3])), min_size=1, max_size=3),
)
def test_context_and_choice_are_the_tokens_of_the_whole(service_for, kind, opening, end, choices):
    service, prompt = service_for(kind), opening + end
    context, continuations, tail = join(service, prompt, *choices)
    assert prompt.endswith(tail)
    for choice, ids in zip(choices, continuations, strict=True):
        [whole] = service._encoder.encode([prompt + choice], special_tokens=True, offsets=False)
        assert context + ids == whole.ids.tolist()
        assert service.info.vocabulary.join(ids).endswith(choice.encode())


@pytest.mark.parametrize("choice", ["yes", " yes"])
def test_text_after_ids_gains_no_space(service_for, choice):
    service = service_for("sentencepiece")
    context, [ids], _ = join(service, np.array([1, 300]), choice, terminator=".")
    assert context == [1, 300]
    assert service.info.vocabulary.join(ids) == choice.encode() + b"."


def test_require_eos_ends_a_chat_turn(service_for):
    service, chat = service_for("smol"), Conversation(({"role": "user", "content": "Hi"},))
    _, [ids], _ = join(service, chat, "Hello", require_eos=True)
    assert service.info.vocabulary.join(ids) == b"Hello<|im_end|>"


def test_a_choice_s_dropped_bytes_move_no_token_of_the_prompt_into_it(service_for):
    def joined(choice):
        request = EncodeChoicesRequest((QuestionText("The owl", (choice,)),), 1000)
        return service_for("smol").encode_choices(request)[0].question

    plain, dropped = joined("!"), joined("\x04!")
    assert dropped.context.tolist() == plain.context.tolist()
    assert dropped.choices[0].tolist() == plain.choices[0].tolist()
    with pytest.raises(RequestError, match="no tokens"):
        joined("\x04")
