"""The page shows that it works, that it has stopped and why it failed, and can try again."""

import json

import pytest
from playwright.sync_api import expect

from tests.support.models import GPT2
from tests.support.page import (
    CHAT,
    CHOICES,
    PHONE,
    adding,
    alerts,
    button,
    fill,
    finished,
    is_in_sight,
    messages,
    needs_browser,
    on_both_screens,
    open_view,
    pick,
    press,
    press_and_hold,
    problem,
    reload,
    said,
    surprises,
)
from tests.support.talkers import TIDE

pytestmark = needs_browser


def cut_short(route):
    """Passes on a stream's first token, and then half of an event."""
    if not route.request.post_data_json.get("stream"):
        return route.fallback()
    response, body = route.fetch(max_retries=2), ""  # the server closes idle connections
    for line in response.text().split("\n\n"):
        [choice] = (event := json.loads(line.removeprefix("data: ")))["choices"]
        entries, choice["finish_reason"] = (choice["logprobs"] or {}).get("content", []), None
        del entries[1:]
        body += f"data: {json.dumps(event)}\n\n"
        if entries:
            break
    return route.fulfill(response=response, body=f"{body}{line[:50]}\n\n")


@pytest.mark.parametrize(
    ("screen", "scoring"), [({}, ("Choices", "Compare")), (PHONE, ("Inspect", "Score"))]
)
def test_work_shows_and_escape_stops_it(visit, screen, scoring):
    page = visit(scoring[0], "tiny", **screen).page
    for name, action, url, words in [
        (*scoring, CHOICES, "Scoring…"),
        ("Chat", "Send", CHAT, "Waiting for the first token…"),
    ]:
        press_and_hold(view := open_view(page, name), action, url)
        status = view.locator("[role=status]")
        assert (status.text_content(), is_in_sight(status)) == (words, True)
        page.keyboard.press("Escape")
        finished(view)
        assert (status.text_content(), is_in_sight(status), alerts(page)) == ("Stopped.", True, [])
    press(view, "Dismiss")
    assert not view.locator(".status").is_visible()

    # Neither a second message nor a reload leaves a turn without a reply.
    for message in ("One", "Two"):
        fill(view, message=message, seed=1, max_tokens=1)
        press_and_hold(view, "Send", CHAT)
    assert messages(view) == ["Two"]
    reload(view)
    assert (messages(view), view.locator(".unsent .message").all_text_contents()) == ([], ["One"])
    with page.expect_request(CHAT) as sent:
        press(view, "Send")
    assert sent.value.post_data_json["messages"] == [{"role": "user", "content": "Two"}]


@on_both_screens
def test_a_failure_is_in_sight_and_can_be_tried_again(visit, screen):
    def fails_with(words):
        [alert] = alerts(page)
        assert words in alert
        assert is_in_sight(view.locator(".error"))
        assert is_in_sight(button(view, "Try again"))

    page = (view := visit("Chat", "tiny", **screen)).page
    page.route(CHAT, adding(ignore_eos=True))
    page.route(CHAT, lambda route: route.abort(), times=1)
    press(view, "Send", message="Hi", seed=1, max_tokens=4)
    fails_with("cannot be reached")
    page.route(CHAT, cut_short, times=1)
    press(view, "Try again")
    fails_with("closed before the reply was complete")
    [begun] = surprises(view)
    assert (messages(view), view.locator("[name=message]").input_value()) == (["Hi"], "")
    assert button(view, "Ask again").is_visible()
    press(view, "Try again")
    assert (len(surprises(view)), surprises(view)[0], alerts(page)) == (4, begun, [])
    assert view.locator(".branches, .again:visible").count() == 0

    press(view, "Send", message="Tall.\n" * 30)
    page.route("**/tokenize", lambda route: route.abort(), times=1)
    pick(view, 0)
    fails_with("cannot be reached")
    page.route("**/v1/completions", cut_short)
    press(view, "Try again")
    fails_with("closed before the reply was complete")
    [partly] = said(view)
    page.route("**/v1/completions", adding(ignore_eos=True))
    reload(view)
    press(view, "Ask again")
    assert said(view)[0].startswith(partly)
    assert (len(surprises(view)), view.locator(".chosen").count()) == (5, 1)
    assert "Branch 2 of 2" in view.locator(".branches").text_content()


def test_what_the_server_or_a_proxy_answers_is_put_in_the_page_s_words(visit):
    def refusal(status, code):
        return {"status": status, "json": {"error": {"message": "`--flag`", "code": code}}}

    page = (view := visit("Choices", "tiny", **PHONE)).page
    html = {"content_type": "text/html", "body": "<!doctype html><h1>Sign in</h1>"}
    for answer, words, may_pass in [
        (html, "Something other than logprobe answered", True),
        (html | {"status": 502}, "such as a proxy, answered with status 502", True),
        (html | {"status": 413}, "more than the server takes at once", False),
        (refusal(404, "model_not_found"), "no longer has this model. Choose another.", False),
        (refusal(429, "backlog_full"), "busy with other requests", True),
        ({"content_type": "application/json", "body": '{"data": [{'}, "closed before", True),
    ]:
        press_and_hold(view, "Compare", CHOICES).fulfill(**answer)
        finished(view)
        assert words in view.locator(".error").text_content()
        assert button(view, "Try again").is_visible() == may_pass
    press(view, "Try again")
    assert (view.locator("tbody tr").count(), alerts(page)) == (2, [])

    page.locator("#model").select_option(GPT2)
    view.locator("[name=join]").select_option("chat")
    press(view, "Compare")
    assert "no chat template. Let the labels follow the prompt" in problem(view, "join")
    press(view := open_view(page, "Chat"), "Send", message="Hello")
    advice = "so it cannot chat. Choose another model, or use Inspect or Choices."
    assert alerts(page) == [f"This model has no chat template, {advice}"]
    expect(view.locator("[name=message]")).to_have_value("Hello")
    page.locator("#model").select_option("tiny")
    assert alerts(page) == []
    view.locator("form summary").click()
    press(view, "Send", tools=json.dumps([TIDE] * 2))
    assert problem(view, "tools") == "tools[1].function.name is 'tide', as in an earlier tool."

    # So long a text is slow to lay out, and only the server needs to see it.
    page.route("**/tokenize", adding(prompt="a" * 2_000_001))
    press(view := open_view(page, "Inspect"), "Score")
    assert "too long for the server. Score a part of it" in problem(view, "text")
