"""What the page keeps across a reload, and what it saves as a file."""

import json
import re
from pathlib import Path
from urllib.parse import urljoin

import pytest
from playwright.sync_api import expect

from tests.support.models import CORPUS
from tests.support.page import (
    CHAT,
    HTML,
    PHONE,
    alerts,
    button,
    figure,
    fill,
    messages,
    needs_browser,
    open_view,
    pick,
    press,
    reload,
    rewrite_next_stream,
    run_copied,
    said,
    select,
    surprises,
    wait_until,
)

pytestmark = needs_browser

# Limits the tab's storage to so many characters, or to what it holds, until the page is left.
# Really filling it would slow every reload.
LIMIT_THE_TAB = """most => {
    const size = (all) => Object.entries(all).flat().join("").length;
    const setItem = Storage.prototype.setItem;
    most ??= size(sessionStorage);
    Storage.prototype.setItem = function (name, text) {
        const isFull = size({ ...this, [name]: text }) > Math.max(most, size(this));
        if (isFull) throw new DOMException("", "QuotaExceededError");
        setItem.call(this, name, text);
    };
}"""
FILL_THE_DISK = """() => {
    IDBObjectStore.prototype.put = function () { this.transaction.abort() };
}"""
FORBID_STORAGE = """() => {
    Object.defineProperty(window, "sessionStorage", { get() { throw new DOMException("") } });
}"""
REPLACE_THE_STORAGE = """all => {
    const { visit } = sessionStorage;
    sessionStorage.clear();
    Object.assign(sessionStorage, all, { visit });
}"""
# Takes a call on the database's store, and gives its result.
IN_THE_DATABASE = """() => new Promise((resolve) => {
    indexedDB.open("logprobe").onsuccess = ({ target }) => {
        const store = target.result.transaction("texts", "readwrite").objectStore("texts");
        const request = store.%s;
        store.transaction.oncomplete = () => resolve(request.result);
    };
})"""
# Each token keeps one alternative, which is enough to outgrow the tab's storage.
AS_18000_TOKENS = """events => {
    const event = JSON.parse(events[1].slice("data: ".length));
    const { logprobs } = event.choices[0];
    const [entry] = logprobs.content;
    entry.top_logprobs.length = entry.top_probs.length = 1;
    const nth = (_, n) => ({ ...entry, bytes: [32, 97], logprob: -n / 2000, top_p_logprobs: [] });
    logprobs.content = Array.from({ length: 18000 }, nth);
    events[1] = `data: ${JSON.stringify(event)}\\n\\n`;
    return Infinity;
}"""


def test_inputs_results_and_controls_return_together(visit):
    def everything():
        values = page.locator("input, select, textarea").evaluate_all(
            "nodes => nodes.map(node => [node.value, node.checked])"
        )
        return values, page.locator(".result").all_text_contents(), surprises(page)

    def leave_and_go_back():
        page.goto(urljoin(page.url, "health"))
        page.go_back()

    page = (view := visit("Choices", "tiny")).page
    page.get_by_label("API key").fill("wren-key")
    press(view, "Compare", prompt="Snow is", labels="white\nblack")
    view = open_view(page, "Inspect")
    page.get_by_label("Begin with the start token").uncheck()
    press(view, "Score", text="The owl", nucleus_p=0.5)
    press(chat := open_view(page, "Chat"), "Send", message="Hi", max_tokens=4)
    chat.get_by_label("After sampling").check()
    for turns, leave in [(2, page.reload), (3, leave_and_go_back)]:
        fill(chat, message="Unsent")
        before = everything()
        leave()
        expect(page.locator("#against")).to_be_enabled()
        assert everything() == before
        links = page.locator("a").evaluate_all("a => a.map(a => a.href)")
        assert "wren-key" not in page.url + "".join(links)
        press(chat, "Send", max_tokens=1)
        assert chat.locator(".turn").count() == turns


def test_a_chat_of_18000_tokens_returns_whole(visit):
    def everything():
        return page.evaluate("""() => {
            const tokens = [...document.querySelectorAll(".token")];
            const tint = (node) => Number(node.style.getPropertyValue("--surprise"));
            tokens.at(-1).click();
            const panel = document.querySelector("#chat-view .panel").textContent;
            return [tokens.length, tokens.reduce((sum, node) => sum + tint(node), 0), panel];
        }""")

    page = (view := visit("Chat", "tiny", **PHONE)).page
    rewrite_next_stream(page, AS_18000_TOKENS)
    fill(view, message="Hi", seed=1, max_tokens=1)
    page.keyboard.press("Control+Enter")
    page.wait_for_function("() => document.querySelector('#chat-view[aria-busy=false] .token')")
    before = everything()
    page.reload()
    page.wait_for_function("() => document.querySelector('#chat-view:not([hidden])')")
    assert everything() == before
    assert (before[0], "likeliest tokens" in before[2]) == (18000, True)
    moved = page.evaluate("() => sessionStorage['logprobe-1:/:moved']")
    assert json.loads(moved)["names"] == ["chat"], "it was too large for the tab's storage"
    page.goto(urljoin(page.url, "health"))  # or the next test's screen would lay it all out again


def test_what_the_tab_has_no_room_for_returns_from_the_database(visit):
    page = (view := visit("Inspect", "tiny")).page
    page.locator("#key").fill("wren-key")
    page.evaluate(IN_THE_DATABASE % "clear()")
    page.evaluate(IN_THE_DATABASE % "put({ text: 'old', expires: Date.now() - 1 }, 'closed tab')")
    page.evaluate(LIMIT_THE_TAB, 1000)
    press(view, "Score", text=(text := " ".join(CORPUS * 2)))
    records = json.dumps(page.evaluate(IN_THE_DATABASE % "getAll()"))
    assert ("inspect-view,text" in records, "wren-key" in records) == (True, False)
    before = surprises(view)
    reload(view)
    select(view, 0)
    assert (surprises(view), alerts(page)) == (before, [])
    assert view.locator("[name=text]").input_value() == text
    assert view.locator(".alternative").count() >= 10
    wait_until(page, lambda: not page.evaluate(IN_THE_DATABASE % "count('closed tab')"))

    # Without the database, a result first loses its alternatives.
    page.evaluate(FILL_THE_DISK)
    page.evaluate(LIMIT_THE_TAB, 400 * len(before))
    press(view, "Score", nucleus_p=0.8)
    assert "no room to keep all of this" in page.locator("#storage-error").text_content()
    page.evaluate(IN_THE_DATABASE % "count()")  # it waits for what was begun before
    reload(view)
    select(view, 0)
    assert surprises(view) == before
    expect(view.locator("aside")).to_contain_text("no room to keep the alternatives")
    page.evaluate(FILL_THE_DISK)
    page.evaluate(LIMIT_THE_TAB, 9000)
    fill(view, nucleus_p=0.7)
    reload(view)
    expect(view.get_by_role("alert")).to_contain_text("too large")
    expect(view.locator("[name=text]")).to_have_value(text)


def test_alternatives_never_take_the_room_of_a_chat_or_of_what_was_typed(visit):
    page = (view := visit("Chat", "tiny")).page
    press(view, "Send", message="First", seed=1, max_tokens=20)
    first = said(view)
    press(view, "New chat")
    press(view, "Send", message="Second")
    # The tab and the disk are full, and then more is typed.
    page.evaluate(LIMIT_THE_TAB, None)
    page.evaluate(FILL_THE_DISK)
    view.get_by_label("Message").fill(typed := "A long draft. " * 100)
    reload(view)
    assert (view.get_by_label("Message").input_value(), messages(view)) == (typed, ["Second"])
    view.get_by_text("Earlier chats (1)").click()
    press(view, "First")
    assert said(view) == first

    page.evaluate(FORBID_STORAGE)
    press(view, "New chat")
    assert "lets this page store nothing" in page.locator("#storage-error").text_content()


def test_what_the_page_of_0b0543a_stored_returns(visit):
    """The file holds that page's storage, and its tints, after a result in each view. The chat has
    tools, and a reply that was branched twice, with the seeds 1, 2 and 3."""
    stored = json.loads(Path(__file__).with_name("stored_by_0b0543a.json").read_text())
    page = (view := visit("Chat", "tiny")).page
    page.goto(urljoin(page.url, "health"))
    page.evaluate(REPLACE_THE_STORAGE, stored["storage"])
    page.go_back()
    view.wait_for()
    assert surprises(page) == pytest.approx(stored["tints"])
    assert page.locator("#key").input_value() == "wren-key"
    assert page.locator("tbody th").all_text_contents() == ["·white", "·black"]
    assert page.locator(".outdated").count() == 0
    assert view.locator(".provenance .note").text_content().splitlines()[1:] == [
        "Token 1: temperature 0.7, top-p 0.9, seed 1",
        "Token 2: picked by you",
        "Tokens 3 to 4: temperature 0.7, top-p 0.9, seed 2",
        "Token 5: picked by you",
        "Token 6: temperature 0.7, top-p 0.9, seed 3",
    ]
    press(view, "Next branch")
    assert len(run_copied(view)[0]) > 1, "its request, with the tools, still gives a stream"
    pick(view, 0)
    [branched] = said(view)
    with page.expect_request(CHAT) as sent:
        press(view, "Send", message="More")
    assert [own["content"].strip() for own in sent.value.post_data_json["messages"]] == [
        "Hi",
        branched.strip(),
        "More",
    ]
    fill(open_view(page, "Inspect"), text="Another")
    assert page.locator(".outdated").count() == 1


def test_a_saved_result_opens_without_a_server_and_html_stays_text(visit, tmp_path):
    def shown(view):
        texts = view.locator(".tokens, .turn .message, tbody, dl").all_text_contents()
        return texts, surprises(view)

    text = f"{HTML}<!--"
    page = visit("Inspect", "tiny", **PHONE).page
    page.locator("#key").fill("wren-key")
    page.locator("#against").select_option("tuned")
    expected = {}
    for name, action, fields, own in [
        ("Inspect", "Score", {"text": text}, ".side .tokens"),
        ("Chat", "Send", {"message": text, "seed": 1, "max_tokens": 4}, ".message"),
        ("Choices", "Compare", {"prompt": text, "labels": text}, "tbody th"),
    ]:
        press(view := open_view(page, name), action, **fields)
        assert view.locator(own).first.text_content().replace("·", " ").endswith(text)
        assert (view.locator("img, script, b").count(), page.title()) == (0, "logprobe")
        expected[name] = shown(view)
        with page.expect_download() as download:
            button(view, "Save as HTML").click()
        download.value.save_as(tmp_path / download.value.suggested_filename)

    page.goto("about:blank")
    asked = []
    page.route(re.compile("^http"), lambda route: asked.append(route.request.url) or route.abort())
    for name in ("Choices", "Chat", "Inspect"):
        file = tmp_path / f"logprobe-{name.lower()}.html"
        assert "wren-key" not in file.read_text()
        page.goto(file.as_uri())
        view = page.locator("section")
        assert shown(view) == expected[name]
        assert view.locator("img, script, b").count() == 0
        assert page.title() == f"logprobe: {name.lower()}"
        assert page.evaluate("() => document.documentElement.scrollWidth == innerWidth")
        if name == "Choices":
            assert view.locator(".message").text_content() == text
        else:
            view.locator(".surprise").click()
            assert view.locator("div.alternative").count() >= 10
    view.locator("[value=divergence]").check()
    button(view, "Next largest divergence").click()
    assert figure(view, "KL divergence, at least") == figure(view, "Largest KL, at least")
    assert asked == []
