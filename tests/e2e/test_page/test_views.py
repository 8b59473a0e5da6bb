"""The page in headless Chromium, against the real server."""

import json
import math
import re

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support.models import CORPUS, GPT2, SMOL
from tests.support.oracle import distributions, hf_tokenizer, token_logprobs
from tests.support.page import (
    CHAT,
    PHONE,
    adding,
    alerts,
    button,
    copied_body,
    figure,
    fill,
    finished,
    is_in_sight,
    needs_browser,
    on_both_screens,
    open_view,
    press,
    problem,
    reload,
    rewrite_next_stream,
    run_copied,
    said,
    select,
    surprises,
    tint_of,
    tints_in,
)
from tests.support.talkers import TIDE, written

PLACE_SHOWN = "nodes => nodes.findIndex(node => node.matches('.shown'))"
# The role and the first token come at once. The others wait, and the reply never ends.
WITHOUT_AN_END = """events => {
    const going = events.slice(0, -1).map(event => event.replace('"length"', "null"));
    events.splice(0, Infinity, ...going);
    return 2;
}"""

pytestmark = needs_browser


def test_inspect_shows_the_models_numbers(visit):
    text = "The capital of France is Paris"
    ids = [50256, *hf_tokenizer(GPT2)(text)["input_ids"]]
    expected, last = token_logprobs(GPT2, ids), distributions(GPT2, ids)[-2]
    view = visit("Inspect", GPT2)
    press(view, "Score", text=text, nucleus_p=0.2)
    assert view.locator(".token").all_text_contents() == re.findall(r" ?\w+", text)
    assert surprises(view) == pytest.approx(list(map(tint_of, expected)), abs=1e-4)
    assert figure(view, "Perplexity") == pytest.approx(math.exp(-expected.mean()), abs=0.02)

    view.locator(".token").last.hover()
    expect(view.locator("h2 code")).to_have_text("·Paris")
    assert figure(view, "Rank") == (last > expected[-1]).sum() + 1
    assert figure(view, "Entropy") == pytest.approx(-(math.e**last * last).sum(), abs=0.006)
    best = (-last).argsort()[:10]
    size = int(((math.e ** last[best]).cumsum() < 0.2).sum()) + 1
    rows = view.locator(".alternatives li").all_text_contents()
    assert rows.pop(size).startswith(f"Nucleus ends after {size} tokens")
    names = [hf_tokenizer(GPT2).decode([token]).replace(" ", "·") for token in best]
    assert view.locator(".alternative code").all_text_contents() == [*names, "·Paris"]
    assert rows[0].endswith(f"{math.exp(last.max()):.1%}")


def test_the_keyboard_reaches_a_character_made_of_pieces(visit):
    view = visit("Inspect", GPT2)
    keyboard = view.page.keyboard
    view.locator("[name=text]").fill("a🦜é")
    keyboard.press("Control+Enter")
    finished(view)
    assert view.locator(".token").all_text_contents() == ["a", "🦜", "é"]
    button(view, "Copy as curl").focus()
    keyboard.press("Tab")
    keyboard.press("ArrowRight")
    expect(view.locator(".pieces")).to_contain_text("🦜 is 3 tokens")
    assert view.locator("h2 code").all_text_contents() == [r"\xf0\x9f", r"\xa6", r"\x9c"]


def test_the_start_token_shows_and_can_be_turned_off(visit, gpt2):
    text, view = "The capital of France is Paris", visit("Inspect", GPT2)
    press(view, "Score", text=text)
    assert view.locator(".start").text_content() == "<|endoftext|>"
    view.get_by_label("Begin with the start token").uncheck()
    press(view, "Score")
    _, *echoed = gpt2.complete(text, echo=True, max_tokens=0, logprobs=0)["logprobs"][
        "token_logprobs"
    ]
    assert figure(view, "Perplexity") == pytest.approx(math.exp(-np.mean(echoed)), abs=0.006)
    assert figure(view, "Bits per byte") == pytest.approx(-sum(echoed) / math.log(2) / 27, abs=6e-4)
    assert (view.locator(".start").count(), view.locator(".unscored").text_content()) == (0, "The")
    view.locator(".unscored").click()
    expect(view.locator("aside")).to_contain_text("no probability")
    press(view, "Score", text="The")
    assert "too short" in problem(view, "text")


@pytest.mark.parametrize("start", [[1], []])
def test_a_long_text_is_scored_in_the_command_s_windows(visit, tiny_folder, start):
    text, view = " ".join(CORPUS * 11), visit("Inspect", "tiny")
    ids, expected = hf_tokenizer(tiny_folder).encode(text, add_special_tokens=False), []
    room = 256 - len(start)
    for end in dict.fromkeys([*range(room, len(ids), 128), len(ids)]):
        count = end - (not start) - len(expected)
        expected += list(token_logprobs(tiny_folder, start + ids[end - room : end])[-count:])
    view.get_by_label("Begin with the start token").set_checked(bool(start))
    press(view, "Score", text=text)
    assert len(ids) > 2 * 256
    assert figure(view, "Tokens") == len(expected)
    assert figure(view, "Log-likelihood") == pytest.approx(sum(expected), abs=0.02)
    assert sum(r["data"][0]["choices"][0]["logprob"] for r in run_copied(view)) == pytest.approx(
        sum(expected), abs=0.02
    )


def test_a_button_and_a_key_lead_to_the_most_surprising_tokens(visit):
    text, view = "The capital of France is cheese and Paris", visit("Inspect", GPT2)
    ids = hf_tokenizer(GPT2)(text).input_ids
    order = token_logprobs(GPT2, [50256, *ids]).argsort()
    press(view, "Score", text=text)
    view.locator("[name=text]").press("n")
    assert view.locator(".shown").count() == 0
    press(view, "Next most surprising")
    for place in order[:3]:
        expect(view.locator(".token").nth(int(place))).to_be_focused()
        view.page.keyboard.press("n")


def test_two_models_are_tinted_by_their_difference(visit, tiny_folder, adapter):
    view = visit("Inspect", "tiny")
    view.get_by_label("Compare with").select_option("tuned")
    press(view, "Score", text=(text := "The wren sings at dawn"))
    ids = hf_tokenizer(tiny_folder).encode(text)
    leads = token_logprobs(tiny_folder, ids) - token_logprobs(adapter[1], ids)
    for side, own in zip(view.locator(".side").all(), (leads, -leads), strict=True):
        assert surprises(side) == pytest.approx(np.minimum(1, abs(own) / math.log(100)), abs=1e-3)
        assert side.locator(".ahead").count() == (own > 0).sum()
    select(view, 0)
    view.page.evaluate("() => scrollTo(0, document.body.scrollHeight)")
    assert is_in_sight(view.locator(".comparison"))

    view.page.locator("#model").select_option(GPT2)
    view.get_by_label("Compare with").select_option(SMOL)
    press(view, "Score", text="In 1889")  # one token for the year, and five
    whole, digits = (
        token_logprobs(name, hf_tokenizer(name).encode("<|endoftext|>In 1889"))
        for name in (GPT2, SMOL)
    )
    assert (len(whole), len(digits)) == (2, 6)
    view.locator(".token").last.click()
    lead = figure(view, "Difference in logprob")
    assert lead == pytest.approx(digits[1:].sum() - whole[1], abs=2e-3)
    assert "do not have the same tokens" in view.locator(".card > .note").text_content()
    assert view.locator(".switch").count() == 0


def test_chat_continues_from_an_alternative(visit):
    tokenizer, messages = hf_tokenizer(SMOL), [{"role": "user", "content": "Name a bird."}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    reply = []
    for rank in (0, 1, 0, 0, 0):  # greedy, but for the runner-up in second place
        reply.append(int((-distributions(SMOL, prompt + reply)[-1]).argsort()[rank]))
    view = visit("Chat", SMOL)
    press(view, "Send", message="Name a bird.", temperature=0, max_tokens=3)
    tokens = view.locator(".token")
    assert tokens.count() == 3
    assert tokens.nth(1).text_content() != tokenizer.decode(reply[1:2])

    tokens.nth(1).click()
    for key in ("Enter", "Tab", "Enter"):
        view.page.keyboard.press(key)
    finished(view)
    assert tokens.all_text_contents() == [tokenizer.decode([token]) for token in reply]
    expected = token_logprobs(SMOL, prompt + reply)[-5:]
    assert surprises(view) == pytest.approx(list(map(tint_of, expected)), abs=1e-4)
    view.get_by_label("After sampling").check()
    assert surprises(view) == [0, 1, 0, 0, 0], "at temperature 0 the runner-up had no chance"
    expect(view.locator(".stage")).to_contain_text("After sampling")
    view.get_by_label("Before sampling").check()
    expect(view.locator(".stage")).to_contain_text("Before sampling")

    with view.page.expect_request("**/chat/completions") as sent:
        press(view, "Send", message="Again.", max_tokens=1)
    history = [message["content"] for message in sent.value.post_data_json["messages"]]
    assert history == ["Name a bird.", tokenizer.decode(reply), "Again."]


def test_choosing_the_end_of_the_turn_ends_the_reply(visit):
    view = visit("Chat", SMOL)
    press(view, "Send", message="What is the capital of France?", temperature=0, max_tokens=8)
    tokens = view.locator(".token")
    tokens.nth(7).click()
    view.locator("button.alternative", has_text="<|im_end|>").click()
    finished(view)
    *said, end = tokens.all_text_contents()
    assert (len(said), end) == (7, "<|im_end|>")
    with view.page.expect_request("**/chat/completions") as sent:
        press(view, "Send", message="Thanks.", max_tokens=1)
    assert sent.value.post_data_json["messages"][1]["content"] == "".join(said)


def test_a_branch_keeps_the_later_turns_and_copies_its_own_request(visit):
    view = visit("Chat", SMOL)
    view.page.evaluate("() => { let count = 0; Math.random = () => ++count / 100 }")
    for message in ("Name a bird.", "And another."):
        press(view, "Send", message=message, max_tokens=5, temperature=1, top_p=1)
    before = said(view)
    view.locator("[name=temperature]").fill("0.1")
    for turn in view.locator(".turn").all():
        [chunks] = run_copied(turn)
        assert surprises(turn) == tints_in(chunks)
        assert f"seed {copied_body(turn)['seed']}" in turn.locator(".note").text_content()

    view.locator(".token").nth(1).click()
    view.locator("button.alternative:not(.own)").first.click()
    finished(view)
    branch = said(view)
    assert len(branch) == 1
    assert branch[0] != before[0]
    assert surprises(view)[2:] == tints_in(*run_copied(view))
    press(view, "Previous branch")
    assert said(view) == before
    press(view, "Next branch")
    assert said(view) == branch


def test_a_failed_run_keeps_the_result_before_it(visit):
    view = visit("Choices", "tiny")
    press(view, "Compare", prompt="I planted a", labels="pear\npear tree")
    expect(view.locator(".card")).to_contain_text("One label begins another")
    press(view, "Compare", labels="\n".join(map(str, range(1100))))
    assert "more labels" in problem(view, "labels")
    view.get_by_text("Earlier result").click()
    assert copied_body(view)["choices"] == [" pear", " pear tree"]


def test_thoughts_and_calls_are_marked_and_a_call_gets_its_result(visit):
    reply = f"<think>Look.</think>So.{written('tide', port='Hull')}"

    view = visit("Chat", "talker")
    view.page.route(CHAT, adding(structured_outputs={"choice": [reply]}))
    view.get_by_text("Reasoning and tools").click()
    press(view, "Send", tools="{")
    assert "not JSON" in problem(view, "tools")
    press(view, "Send", tools=json.dumps(TIDE))
    assert view.locator(".region").all_text_contents() == ["reasoning", "answer", "tool call"]
    assert "".join(view.locator("[data-region=reasoning]").all_text_contents()) == "Look."
    view.get_by_label("Result of the call").fill("High.")
    with view.page.expect_request("**/chat/completions") as sent:
        press(view, "Send")
    _, called, result = sent.value.post_data_json["messages"]
    assert (called["content"], called["reasoning"]) == ("So.", "Look.")
    assert result == {
        "role": "tool",
        "tool_call_id": called["tool_calls"][0]["id"],
        "content": "High.",
    }
    assert view.locator(".turn").count() == 2


def test_stop_stays_in_place_while_a_reply_grows(visit):
    view = visit("Chat", "tiny", **PHONE)
    rewrite_next_stream(view.page, WITHOUT_AN_END)
    view.page.route(CHAT, adding(ignore_eos=True))
    fill(view, seed=1, max_tokens=60)
    view.locator("form summary").click()  # now the form is taller than the window
    view.page.evaluate("() => scrollTo(0, document.body.scrollHeight)")
    button(view, "Send").click()
    expect(view.locator(".progress")).to_have_text("Writing…")
    assert is_in_sight(view.locator(".tokens"))
    place = button(view, "Stop").bounding_box()
    view.page.evaluate("() => release(Infinity)")
    view.locator(".token").nth(30).wait_for(state="attached")
    assert button(view, "Stop").bounding_box() == place

    select(view, 0)
    assert is_in_sight(button(view, "Stop"))
    stop, sheet = button(view, "Stop").bounding_box(), view.locator("aside").bounding_box()
    assert stop["y"] + stop["height"] <= sheet["y"]
    button(view, "Stop").dblclick()
    finished(view)
    assert (view.locator(".progress").text_content(), alerts(view)) == ("Stopped.", [])
    assert view.locator(".chosen").count() == 0
    expect(view.locator(".turn .note")).to_contain_text("not finished")
    press(view, "New chat")
    assert view.locator(".token").count() == 0


def test_a_server_that_restarts_in_mid_reply_loses_nothing_that_it_has_said(visit, server):
    view = visit("Chat", SMOL)
    view.page.route(CHAT, adding(ignore_eos=True), times=1)
    fill(view, message="Write a very long story about a wren.", temperature=0, max_tokens=1500)
    button(view, "Send").click()
    view.locator(".token").nth(1).wait_for()
    [ingress] = server.titled(":ingress")
    ingress.kill()
    expect(view.get_by_role("alert")).to_contain_text("closed before the reply was complete")
    expect(view.locator(".turn .note")).to_contain_text("not finished")
    [partly] = said(view)
    with view.page.expect_request("**/chat/completions") as sent:
        press(view, "Send", message="Go on.", max_tokens=2)
    assert sent.value.post_data_json["messages"][1]["content"] == partly
    assert len(said(view)) == 2


def test_a_label_follows_a_space_or_indentation_and_the_page_shows_it(visit):
    view = visit("Choices", "tiny")
    fill(view, labels=" white ")
    for prompt, sent, label in [
        ("Snow is ", "Snow is", " white"),
        ("Snow is  ", "Snow is", " white"),
        ("A:\n", "A:\n", " white"),
        ("A:\n  ", "A:\n ", "  white"),
        ("A:\t", "A:\t", "white"),
    ]:
        press(view, "Compare", prompt=prompt)
        fill(view, prompt="Changed")
        assert copied_body(view) == {"model": "tiny", "prompt": sent, "choices": [label]}
        shown = view.locator(".context code, tbody th").all_text_contents()
        assert shown == [own.translate(str.maketrans(" \n\t", "·↵⇥")) for own in (sent, label)]


def test_a_bad_field_is_named_in_the_page_s_own_words(visit):
    cases = {
        ("Inspect", "Score"): [("text", "", "Type a text"), ("nucleus_p", 2, "from 0 to 1")],
        ("Chat", "Send"): [
            ("message", "", "Type a message"),
            ("message", "a " * 300, "too long"),
            ("temperature", 101, "0 to 100"),
            ("top_k", 1.5, "a whole number"),
        ],
        ("Choices", "Compare"): [
            ("labels", " \n", "at least one"),
            ("labels", "a\na ", "the same"),
            ("prompt", "a " * 300, "too long"),
        ],
    }
    page = visit("Inspect", "tiny").page
    for (name, action), own in cases.items():
        view = open_view(page, name)
        for field, value, words in own:
            usual = view.locator(f"[name={field}]").input_value()
            press(view, action, **{field: value})
            assert words in problem(view, field)
            assert len(alerts(view)) == 1
            fill(view, **{field: usual})
            assert alerts(view) == []


def test_nothing_reaches_past_a_phone_s_width(visit):
    page = visit("Inspect", SMOL, viewport={"width": 320, "height": 640}).page
    page.locator("#against").select_option(GPT2)
    for name, action, fields in [
        ("Inspect", "Score", {"text": "W" * 60 + " " * 60 + " owls" * 20}),
        ("Chat", "Send", {"message": "W" * 60, "max_tokens": 2}),
        ("Choices", "Compare", {"prompt": "W" * 60, "labels": "W" * 60}),
    ]:
        press(view := open_view(page, name), action, **fields)
        press(view, "Copy as curl")
        edges = "nodes => nodes.map(node => node.getBoundingClientRect().right)"
        lines = view.locator(".token.whole").evaluate_all(
            "nodes => nodes.map(n => n.getClientRects().length)"
        )
        assert set(lines) <= {1}
        assert max(page.locator("body *").evaluate_all(edges)) <= 320
        assert page.evaluate("() => document.documentElement.scrollWidth") == 320


def test_a_phone_s_sheet_covers_nothing_and_a_double_tap_starts_no_branch(visit):
    view = visit("Chat", "tiny", **PHONE)
    view.page.route(CHAT, adding(ignore_eos=True))
    press(view, "Send", message="Hi", seed=1, max_tokens=150)
    panel, tokens = view.locator(".panel"), view.locator(".token.whole")
    lowest = "node => node.scrollIntoView({ block: 'end' })"
    tokens.last.evaluate(lowest)  # where the sheet will bring an alternative
    box = tokens.last.bounding_box()
    point = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    view.page.mouse.dblclick(*point)
    assert view.page.evaluate(
        "at => !!document.elementFromPoint(...at).closest('.alternative')", point
    )
    finished(view)
    assert (view.locator("aside.pinned").count(), view.locator(".chosen").count()) == (1, 0)

    assert panel.evaluate("node => (node.scrollTop = 1000, node.scrollTop)") > 0
    close = button(view, "Close").bounding_box()
    assert close["y"] + close["height"] <= panel.bounding_box()["y"]
    tokens.nth(-2).dispatch_event("click")
    assert panel.evaluate("node => node.scrollTop") == 0
    assert view.page.evaluate("() => scrollY") > 200
    assert is_in_sight(view.locator(".switch"))

    press(view, "Next surprise")
    assert surprises(view)[view.locator(".token").evaluate_all(PLACE_SHOWN)] == max(surprises(view))
    press(view, "Close")
    assert view.locator("aside.pinned").count() == 0


@on_both_screens
def test_up_and_down_move_between_lines_and_between_alternatives(visit, screen):
    view = visit("Inspect", "tiny", **screen)
    press(view, "Score", text="\n".join(["The wren sings at dawn"] * 4))
    keyboard, tokens = view.page.keyboard, view.locator(".token")
    second, third, fourth = (
        p for p, t in enumerate(tokens.all_text_contents()) if t == " sings" and p > 4
    )
    tokens.nth(third).click()
    for key, place in [("Up", second), ("Down", third), ("Down", fourth), ("Down", fourth)]:
        keyboard.press(f"Arrow{key}")
        assert tokens.evaluate_all(PLACE_SHOWN) == place

    press(view := open_view(view.page, "Chat"), "Send", seed=1, max_tokens=1)
    view.locator(".token").focus()
    select(view, 0)
    for key in ("Enter", "ArrowDown", "ArrowDown", "ArrowUp"):
        keyboard.press(key)
    expect(view.locator("button.alternative").nth(1)).to_be_focused()

    # A setting that is in force shows, also while it is folded away.
    view.page.keyboard.press("Escape")
    view.page.keyboard.press("Escape")
    (heading := view.locator("form summary")).click()
    view.locator("[name=reasoning]").select_option("high")
    reload(view)
    assert view.locator("[name=reasoning]").is_visible()
    fill(view, tools=json.dumps(TIDE))
    heading.click()
    assert heading.text_content() == "Reasoning and tools: effort high, tools offered"


def test_choices_on_a_phone(visit):
    ids = [hf_tokenizer(GPT2)(f"Snow is {colour}")["input_ids"] for colour in ("white", "black")]
    absolute = [math.exp(token_logprobs(GPT2, whole)[-1]) for whole in ids]
    view = visit("Choices", GPT2, **PHONE)
    press(view, "Compare", prompt="Snow is", labels="white\n\nblack\n")
    read = "nodes => nodes.map(node => Number(node.style.getPropertyValue('--share')))"
    expected = [share for value in absolute for share in (value / sum(absolute), value)]
    assert view.locator(".bar").evaluate_all(read) == pytest.approx(expected, rel=1e-3)
    assert view.locator("tbody th").all_text_contents() == ["·white", "·black"]
    assert view.page.evaluate("() => document.documentElement.scrollWidth") == 360
