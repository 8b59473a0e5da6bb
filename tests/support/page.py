"""Driving and reading the page in headless Chromium."""

import json
import math
import re
import shlex
import shutil
import subprocess

import pytest
from playwright.sync_api import expect

_NAMES = "chromium-headless-shell", "chromium", "chromium-browser"  # the first takes least CPU
CHROMIUM = next(filter(None, map(shutil.which, _NAMES)), None)
QUIET = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]
DESKTOP = {"width": 1280, "height": 720}
PHONE = {"viewport": {"width": 360, "height": 700}, "color_scheme": "dark"}
PATIENCE_MS = 120_000  # a bound against hanging

needs_browser = pytest.mark.skipif(
    not (CHROMIUM and shutil.which("curl")),
    reason="the browser tests need Chromium (Debian: chromium-headless-shell) and curl on PATH",
)


def finished(view):
    expect(view).to_have_attribute("aria-busy", "false")


def press(view, button, **fields):
    for name, value in fields.items():
        view.locator(f"[name={name}]").fill(str(value))
    view.get_by_role("button", name=button, exact=True).click()
    finished(view)


def press_and_hold(view, button, url):
    """Returns the route of the request to `url`, which waits to be continued or aborted."""
    held = []
    view.page.route(url, lambda route: held.append(route), times=1)
    with view.page.expect_request(url):
        view.get_by_role("button", name=button, exact=True).click()
    while not held:
        view.page.wait_for_timeout(10)
    return held[0]


def figure(view, name):
    text = view.locator(f"dt:text-is('{name}') + dd").first.inner_text()
    return float(text.split()[0].replace(",", ""))


def surprises(view):
    read = "nodes => nodes.map(node => Number(node.style.getPropertyValue('--surprise')))"
    return view.locator(".token").evaluate_all(read)


def problem(view, field):
    expect(view.locator(f"[name={field}]")).to_be_focused()
    return view.locator(f"[name={field}][aria-invalid] + .problem").text_content()


def said(view):
    return view.locator(".tokens").all_text_contents()


def copied(card):
    card.get_by_role("button", name=re.compile("Cop")).click()
    return card.locator(".command").text_content()


def copied_body(card):
    return json.loads(shlex.split(copied(card))[-1])


def run_copied(card):
    """Each command's reply; of a stream, the list of its events."""
    replies = []
    for command in re.split(r"\n(?=curl )", copied(card)):
        text = subprocess.check_output(["sh", "-c", f"{command} -s --noproxy '*'"], timeout=120)
        events = re.findall(rb"^data: ({.*)", text, re.MULTILINE)
        replies.append(list(map(json.loads, events)) or json.loads(text))
    return replies


def tints_in(chunks):
    logprobs = (chunk["choices"][0]["logprobs"] or {} for chunk in chunks)
    entries = [entry for own in logprobs for entry in own.get("content", ())]
    return pytest.approx([tint_of(entry["logprob"]) for entry in entries], abs=1e-4)


def tint_of(logprob):
    return min(1, -logprob / math.log(1e5))
