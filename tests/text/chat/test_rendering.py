"""The model sees every message, or the request is refused."""

from datetime import date
from functools import cache
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from logprobe_workers.messages.errors import RequestError
from logprobe_workers.text.chat.conversation import Conversation
from logprobe_workers.text.chat.rendering import Renderer
from logprobe_workers.text.chat.template import ChatTemplate
from tests.support import templates
from tests.support.models import sentencepiece_tokenizer
from tests.support.templates import QUESTION, said

tokenizer = cache(sentencepiece_tokenizer)


@cache
def renderer(template):
    return Renderer(ChatTemplate(tokenizer(), Path(), template))


def render(template, *messages, continues=False, **variables):
    return renderer(template).render(Conversation(messages, not continues, continues, variables))


def test_a_template_that_reads_only_parts_gets_parts():
    assert render(templates.PARTS_ONLY, QUESTION) == "user:Name a bird;"


@pytest.mark.parametrize("template", [templates.NO_DEVELOPER, templates.NO_SYSTEM])
@pytest.mark.parametrize("role", ["system", "developer"])
def test_an_instruction_takes_the_role_that_the_template_has(template, role):
    assert render(template, said(role, "Use Latin"), QUESTION) == "Use Latin;Name a bird;"


@pytest.mark.parametrize(
    ("template", "messages", "place"),
    [
        (templates.RERANKER, [QUESTION], 0),
        (templates.NO_DEVELOPER, [QUESTION, said("assistant", "Wren"), QUESTION], 1),
        ("{{messages[-1].content}}", [QUESTION, said("assistant", "Wren"), QUESTION], 0),
        ("{{messages[0].content[:8]}}", [QUESTION], 0),
        (templates.DROPS_THOUGHTS, [said("user", "What does </think> mean?")], 0),
    ],
)
def test_a_message_that_would_be_lost_is_named(template, messages, place):
    with pytest.raises(RequestError, match="would drop") as caught:
        render(template, *messages)
    assert caught.value.param == f"messages[{place}]"


def test_a_role_is_accepted_if_the_template_knows_it():
    template = "{% for m in messages %}{{'#' if m.role == 'context'}}{{m.content}}{% endfor %}"
    assert render(template, said("context", "Owls")) == "#Owls"
    with pytest.raises(RequestError, match="no role 'usr'"):
        render(template, said("usr", "Owls"))


def test_earlier_thoughts_may_go_but_a_prefill_is_whole():
    reply = said("assistant", "<think>small</think>Wr")
    assert "assistant:Wr;" in render(templates.DROPS_THOUGHTS, QUESTION, reply, QUESTION)
    continued = render(templates.DROPS_THOUGHTS, QUESTION, reply, continues=True)
    assert continued == "user:Name a bird;assistant:<think>small</think>Wr"


def test_the_date_can_be_pinned():
    template = "{{strftime_now('%Y-%m-%d')}} {{messages[0].content}}"
    before = date.today()
    assert render(template, QUESTION)[:10] in (before.isoformat(), date.today().isoformat())
    for pinned in ("2024-02-29", "29 Feb 2024"):
        assert render(template, QUESTION, date_string=pinned) == "2024-02-29 Name a bird"
    with pytest.raises(RequestError, match="must be a date"):
        render(template, QUESTION, date_string="soon")


ROLES = ["system", "developer", "user", "assistant", "query", "document"]
_LOOPS = st.sampled_from(["messages", "messages[1:]", "messages[-2:]", "messages[:1]"])
_BODIES = st.sampled_from(
    [
        "{{m.content}}",
        "{{m.content|trim}}",
        "{% for p in m.content %}{{p.text}}{% endfor %}",
        "{{m.content if m.content is string else m.content[0].text}}",
        "{{m.content.split('</think>')|last}}",
        "{{m.content.split('\\n')|first}}",
        "{{m.content[:12]}}",
        "{{m.content if loop.last or m.role != 'assistant'}}",
        "{{m.content if loop.first or m.role != 'system'}}",
        "{{raise_exception('no') if m.role == 'system' else m.content}}",
    ]
)


@st.composite
def drawn_templates(draw):
    roles = draw(st.just(ROLES) | st.lists(st.sampled_from(ROLES), min_size=1, unique=True))
    loop = f"{{% for m in {draw(st.just('messages') | _LOOPS)} if m.role in {roles} %}}"
    return f"{loop}[{{{{m.role}}}}]{draw(_BODIES)};{{% endfor %}}"


@settings(max_examples=400)
@given(
    drawn_templates(),
    st.lists(
        st.tuples(st.sampled_from(ROLES), st.sampled_from([" ", "\n", "</think>", " and " * 4])),
        min_size=1,
        max_size=4,
    ),
    st.booleans(),
)
def test_no_text_is_lost_in_silence(template, turns, continues):
    messages = [said(role, f"wren{at}{gap}owl{at}") for at, (role, gap) in enumerate(turns)]
    try:
        text = render(template, *messages, continues=continues)
    except RequestError:
        return
    for at, (role, gap) in enumerate(turns):
        is_prefill = continues and at == len(turns) - 1
        is_old_thought = role == "assistant" and gap == "</think>" and not is_prefill
        assert f"owl{at}" in text
        assert f"wren{at}" in text or is_old_thought


@given(st.lists(st.tuples(st.sampled_from(ROLES), st.text(max_size=8)), min_size=1, max_size=4))
def test_a_template_that_shows_everything_refuses_nothing(turns):
    text = render(templates.PARTS_ONLY, *(said(*turn) for turn in turns))
    assert text == "".join(f"{role.replace('developer', 'system')}:{own};" for role, own in turns)
