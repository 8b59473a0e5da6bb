"""Driving and reading the page in headless Chromium."""

import json
import math
import os
import re
import shlex
import shutil
import subprocess
import time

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
SCREENS = {"desktop": {}, "phone": PHONE}
CHAT, CHOICES = "**/chat/completions", "**/v1/choices"
HTML = """<img src=x onerror="document.title='run'"><script>alert(1)</script></div><b>&amp; '$(x)"""
PATIENCE_MS = 120_000  # a bound against hanging

needs_browser = pytest.mark.skipif(
    not (CHROMIUM and shutil.which("curl")),
    reason="the browser tests need Chromium (Debian: chromium-headless-shell) and curl on PATH",
)
on_both_screens = pytest.mark.parametrize("screen", SCREENS.values(), ids=SCREENS)


def open_view(page, name):
    page.locator(f"nav a:text-is('{name}')").click()
    view = page.locator(f"section[aria-label={name}]")
    view.wait_for()  # the page hears of the new address only after the click
    return view


def button(view, name):
    """Finding it by its role would work out the name of every token too."""
    return view.locator(f'button:text-is("{name}"), button[aria-label="{name}"]')


def finished(view):
    """Waits in the page, which costs less than to ask again and again."""
    view.evaluate_all(
        """([view], patience) => new Promise((resolve, reject) => {
            const check = () => view.getAttribute("aria-busy") === "false" && resolve();
            new MutationObserver(check).observe(view, { attributes: true });
            AbortSignal.timeout(patience).onabort = () => reject(new Error("It is still busy."));
            check();
        })""",
        PATIENCE_MS,
    )


def fill(view, **fields):
    """Sets all fields in one call, and leaves the focus in the last."""
    view.evaluate_all(
        """([view], fields) => {
            for (const [name, value] of Object.entries(fields)) {
                const field = view.querySelector(`[name=${name}]`);
                if (!field.checkVisibility()) throw new Error(`${name} is hidden.`);
                field.focus();
                field.value = value;
                field.dispatchEvent(new Event("input", { bubbles: true }));
            }
        }""",
        {name: str(value) for name, value in fields.items()},
    )


def press(view, name, **fields):
    if fields:
        fill(view, **fields)
    button(view, name).click()
    finished(view)


def wait_until(page, condition):
    """Playwright calls a route's handler only while the test waits for the page."""
    deadline = time.monotonic() + PATIENCE_MS / 1000
    while not condition():
        assert time.monotonic() < deadline
        page.wait_for_timeout(10)


def press_and_hold(view, name, url):
    """Returns the route of the request that the button makes, which waits to be continued."""
    held = []
    view.page.route(url, lambda route: held.append(route), times=1)
    button(view, name).click()
    wait_until(view.page, lambda: held)
    return held[0]


def adding(**fields):
    """A route's handler that adds fields to the request."""
    return lambda route: route.continue_(
        post_data=json.dumps(route.request.post_data_json | fields)
    )


def rewrite_next_stream(page, rewrite):
    """Hands the events of the next streamed reply to `rewrite`, a JavaScript function that may
    change them and returns how many the page gets at once. `release(count)` in the page sends
    more. A route could not hold back only a part of a reply."""
    page.evaluate(
        """() => {
            const real = fetch;
            fetch = async (path, options) => {
                if (!options?.body?.includes('"stream":true')) return real(path, options);
                fetch = real;
                const response = await real(path, options);
                const events = (await response.text()).split(/(?<=\\n\\n)/);
                const start = (stream) => {
                    const encode = (some) => new TextEncoder().encode(some.join(""));
                    window.release = (count) => stream.enqueue(encode(events.splice(0, count)));
                    options.signal.addEventListener("abort", () => stream.error());
                    release((REWRITE)(events));
                };
                return new Response(new ReadableStream({ start }), response);
            };
        }""".replace("REWRITE", rewrite)
    )


def select(view, position):
    view.locator(".token").nth(position).dispatch_event("click")  # a tiny model's may have no text


def pick(view, position):
    select(view, position)
    view.locator("button.alternative:not(.own)").first.click()
    finished(view)


def messages(view):
    return view.locator(".turn .message").all_text_contents()


def alerts(scope):
    return scope.locator("[role=alert]:visible").all_text_contents()


def is_in_sight(locator):
    """Whether all of it is in the window, with nothing over it."""
    return locator.evaluate("""node => {
        const { left, right, top, bottom } = node.getBoundingClientRect();
        const isOwn = (x, y) => node.contains(document.elementFromPoint(x, y));
        return [left + 4, right - 4].every(x => [top + 4, bottom - 4].every(y => isOwn(x, y)));
    }""")


def reload(view):
    view.page.reload()
    view.wait_for()  # what is in the database comes after the page has loaded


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
    card.locator("button", has_text=re.compile("^Cop")).click()
    return card.locator(".command").text_content()


def copied_body(card):
    return json.loads(shlex.split(copied(card))[-1])


def run_copied(card, commands=None, **environment):
    """Each command's reply; of a stream, the list of its events."""
    replies = []
    for own in re.split(r"\n(?=curl )", commands or copied(card)):
        script = own.replace("curl", "curl -s --noproxy '*'", 1).encode()
        text = subprocess.check_output(
            "sh", input=script, env=os.environ | environment, timeout=120
        )
        events = re.findall(rb"^data: ({.*)", text, re.MULTILINE)
        replies.append(list(map(json.loads, events)) or json.loads(text))
    return replies


def tints_in(chunks):
    logprobs = (chunk["choices"][0]["logprobs"] or {} for chunk in chunks)
    entries = [entry for own in logprobs for entry in own.get("content", ())]
    return pytest.approx([tint_of(entry["logprob"]) for entry in entries], abs=1e-4)


def tint_of(logprob):
    return min(1, -logprob / math.log(1e5))
