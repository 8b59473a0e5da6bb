"""The page in headless Chromium, against the real server."""

import json
import math
import re
import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.local import local_server
from tests.support.models import GPT2, SMOL
from tests.support.oracle import distributions, hf_tokenizer, token_logprobs

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
QUIET = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]
HTML = """<img src=x onerror="document.title='run'"><script>alert(1)</script></div><b>&amp; '$(x)"""
PATIENCE_MS = 120_000  # a bound against hanging

pytestmark = pytest.mark.skipif(
    CHROMIUM is None, reason="the browser tests need Chromium on PATH (Debian: chromium)"
)


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@pytest.fixture
def visit(browser, server):
    """Opens a view. No test may cause a script error, break the page's policy or leave the host."""
    problems, contexts = [], []

    def visit(view, model, **options):
        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        page.set_default_timeout(PATIENCE_MS)
        page.on("pageerror", problems.append)
        page.on("dialog", problems.append)
        page.on("console", lambda m: "Failed to load" in m.text or problems.append(m.text))
        page.on("request", lambda r: r.url.startswith(server.url) or problems.append(r.url))
        page.goto(server.url)
        page.get_by_label("Model").select_option(model)
        page.get_by_role("link", name=view).click()
        return page.get_by_role("region", name=view)

    yield visit
    for context in contexts:
        context.close()
    assert not problems


def finished(view):
    expect(view).to_have_attribute("aria-busy", "false")


def press(view, button, **fields):
    for name, value in fields.items():
        view.locator(f"[name={name}]").fill(str(value))
    view.get_by_role("button", name=button, exact=True).click()
    finished(view)


def figure(view, name):
    text = view.locator(f"dt:text-is('{name}') + dd").first.inner_text()
    return float(text.split()[0].replace(",", ""))


def surprises(view):
    read = "nodes => nodes.map(node => Number(node.style.getPropertyValue('--surprise')))"
    return view.locator(".token").evaluate_all(read)


def tint_of(logprob):
    return min(1, -logprob / math.log(1e5))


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
    view.get_by_label("Text").fill("a🦜é")
    keyboard.press("Control+Enter")
    finished(view)
    assert view.locator(".token").all_text_contents() == ["a", "🦜", "é"]
    view.get_by_role("button", name="Copy as curl").focus()
    keyboard.press("Tab")
    keyboard.press("ArrowRight")
    expect(view.locator(".pieces")).to_contain_text("🦜 is 3 tokens")
    assert view.locator("h2 code").all_text_contents() == [r"\xf0\x9f", r"\xa6", r"\x9c"]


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


def test_a_reply_shows_as_it_arrives_and_can_be_stopped(visit):
    view = visit("Chat", SMOL)
    view.get_by_label("Message").fill("Write a very long story about a wren.")
    view.get_by_label("Temperature").fill("0")
    view.get_by_label("Max tokens").fill("1500")
    view.get_by_role("button", name="Send").click()
    view.locator(".token").nth(1).wait_for()
    press(view, "Stop")
    assert view.locator(".error").text_content() == ""
    assert view.locator(".token").count() >= 2
    press(view, "New chat")
    assert view.locator(".token").count() == 0


def test_choices_on_a_phone(visit):
    ids = [hf_tokenizer(GPT2)(f"Snow is {colour}")["input_ids"] for colour in ("white", "black")]
    absolute = [math.exp(token_logprobs(GPT2, whole)[-1]) for whole in ids]
    phone = {"viewport": {"width": 360, "height": 700}, "color_scheme": "dark"}
    view = visit("Choices", GPT2, **phone)
    press(view, "Compare", prompt="Snow is", labels="white\n\nblack\n")
    read = "nodes => nodes.map(node => Number(node.style.getPropertyValue('--share')))"
    expected = [share for value in absolute for share in (value / sum(absolute), value)]
    assert view.locator(".bar").evaluate_all(read) == pytest.approx(expected, rel=1e-3)
    assert view.locator("tbody th").all_text_contents() == ["·white", "·black"]
    assert view.page.evaluate("() => document.documentElement.scrollWidth") == 360


@pytest.mark.parametrize(
    ("name", "button", "fields", "shown"),
    [
        ("Inspect", "Score", {"text": HTML}, ".tokens"),
        ("Chat", "Send", {"message": HTML, "max_tokens": 4}, ".message"),
        ("Choices", "Compare", {"prompt": HTML, "labels": HTML}, "tbody th"),
    ],
)
def test_html_stays_text(visit, name, button, fields, shown):
    view = visit(name, "tiny")
    press(view, button, **fields)
    assert view.locator(shown).text_content().replace("·", " ").strip() == HTML
    assert view.locator("img, script, b").count() == 0
    assert view.page.title() == "logprobe"


def test_errors_are_the_servers_own_words(visit, gpt2):
    view = visit("Chat", GPT2)
    press(view, "Send", message="Hello")
    refusal = gpt2.refusal("/v1/chat/completions", messages=[{"role": "user", "content": "Hello"}])
    expect(view.get_by_role("alert")).to_have_text(refusal["message"])
    expect(view.get_by_label("Message")).to_have_value("Hello")


def test_the_page_of_a_guarded_server_asks_for_the_key(browser, tiny_folder):
    with local_server(tiny_folder, api_key="wren-key") as guarded, browser.new_page() as page:
        page.goto(guarded.url)
        expect(page.get_by_role("alert")).to_contain_text("The API key is missing or wrong")
        page.get_by_label("API key").fill("wren-key")
        page.keyboard.press("Enter")
        expect(page.get_by_label("Model")).to_have_value(tiny_folder)
        view = page.get_by_role("region", name="Inspect")
        press(view, "Score", text="yes")
        assert view.locator(".tokens").text_content().strip() == "yes"
        assert page.get_by_role("alert").count() == 0


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_the_copied_command_runs_and_holds_no_key(visit):
    view = visit("Inspect", "tiny", permissions=["clipboard-read", "clipboard-write"])
    view.page.get_by_label("API key").fill("wren-key")
    with view.page.expect_request("**/v1/choices") as sent:
        press(view, "Score", text=HTML)
    assert sent.value.headers["authorization"] == "Bearer wren-key"
    view.get_by_role("button", name="Copy as curl").click()
    view.get_by_role("button", name="Copied").wait_for()
    command = view.page.evaluate("() => navigator.clipboard.readText()")
    assert "wren-key" not in command
    reply = subprocess.check_output(["sh", "-c", f"{command} --silent --noproxy '*'"], timeout=120)
    [choice] = json.loads(reply)["data"][0]["choices"]
    assert choice["text"] == HTML
    assert choice["logprob"] == pytest.approx(figure(view, "Log-likelihood"), abs=0.006)
