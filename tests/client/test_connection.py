"""The client against servers that fail or go silent, and under proxies and certificates."""

import asyncio
import base64
import logging
import ssl
import subprocess
import sys
import threading
import traceback

import httpx
import pytest

import logprobe
from logprobe.cli import main
from logprobe.transport import connection, retries
from logprobe.transport.address import proxy_for
from serve_app.settings import DEADLINE_HEADER
from tests.support.http import free_port
from tests.support.server import wait_until

BARE_500 = 500, {"content-type": "text/plain"}, b"Internal Server Error"
STARTING = 503, {"retry-after": "0"}, {"error": {"message": "Starting.", "code": "not_ready"}}
REMOTE = "http://wren.invalid:8000"  # only ever asked for through the relay, as its proxy


@pytest.fixture(autouse=True)
def quick_and_without_proxies(monkeypatch):
    monkeypatch.setattr(retries, "RETRY_SECONDS", (0, 0))
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@pytest.fixture
def model(relay):
    with logprobe.connect(relay.url) as model:
        model.expected = model.score("yes", tokens=False).log_likelihood
        relay.requests.clear()
        yield model


def scores(model):
    return model.score("yes", tokens=False).log_likelihood == pytest.approx(model.expected)


def first(relay, count, answer):
    relay.intercept = lambda _: answer() if len(relay.requests) <= count else None


def answer_health(relay, answer):
    """`answer()` gives the headers of each reply to a GET."""

    def get(handler):
        headers = answer()
        handler.send_response(200)
        for name, value in headers.items():
            handler.send_header(name, value)
        handler.end_headers()

    relay.RequestHandlerClass.do_GET = get


@pytest.fixture
def freeze():
    thaw = threading.Event()
    yield lambda: thaw.wait(60) and BARE_500
    thaw.set()


@pytest.fixture
def health_comes_second(relay, model, monkeypatch):
    """However slow the relay is, it has each request before the client asks for its health."""
    sender, sent = model._connection._sender, []
    send, ask = sender._send_while_alive, sender._responds_to_health

    async def ask_later():
        await asyncio.to_thread(wait_until, lambda: len(relay.requests) >= len(sent))
        return await ask()

    monkeypatch.setattr(sender, "_send_while_alive", lambda own: sent.append(own) or send(own))
    monkeypatch.setattr(sender, "_responds_to_health", ask_later)


def failure(capsys, *flags):
    assert main(["score", "yes", *flags]) == 2
    [line] = capsys.readouterr().err.splitlines()
    return line


def test_a_dead_ingress_s_bare_500_is_retried(relay, model):
    first(relay, 2, lambda: BARE_500)
    assert scores(model)
    assert len(relay.requests) == 3


def test_the_server_s_own_500_is_not_retried(relay, model):
    first(relay, 1, lambda: (500, {}, {"error": {"message": "Internal error (KeyError)."}}))
    with pytest.raises(logprobe.LogprobeError, match="KeyError"):
        scores(model)


def test_an_error_does_not_show_an_item_s_index_in_a_batch(relay, model):
    message = "The prompt is too long: `items[0].choices` has 300 tokens with `items[0].prompt`."
    relay.intercept = lambda _: (400, {}, {"error": {"message": message}})
    with pytest.raises(logprobe.InputError) as raised:
        model.choose(["a"], [" b"])
    expected = "`prompt[0]`: The prompt is too long: `choices` has 300 tokens with `prompt`."
    assert str(raised.value) == expected


@pytest.mark.parametrize(("answer", "count"), [((503, {}, b""), 2), (BARE_500, 2), (STARTING, 9)])
def test_a_failure_at_connect_is_retried_and_a_start_is_waited_for(relay, local, answer, count):
    first(relay, count, lambda: answer)
    with logprobe.connect(relay.url) as model:
        assert model.name == local.model


def test_a_get_has_its_query_and_ignored_fields_are_collected(local):
    async def check():
        async with connection.open_connection(local.url, None, None, 1) as client:
            assert (await client.get("/info", model=local.model))["model_id"] == local.model
            with pytest.raises(logprobe.LogprobeError, match="a%26b answered 404"):
                await client.get("/info", model="a&b")
            await client.post("/tokenize", prompt="a", wren=1, owl=2)
            await client.post("/tokenize", prompt="a")
            assert client.ignored == {"wren", "owl"}

    asyncio.run(check())


def test_a_wrong_address_is_tried_once(monkeypatch):
    sent, send = [], httpx.AsyncClient.send
    monkeypatch.setattr(httpx.AsyncClient, "send", lambda *args: sent.append(args) or send(*args))
    with pytest.raises(logprobe.LogprobeError, match="running there"):
        logprobe.connect(f"127.0.0.1:{free_port()}")
    assert len(sent) == 1


@pytest.mark.usefixtures("health_comes_second")
def test_a_frozen_server_is_retried_and_then_given_up(relay, model, freeze, monkeypatch):
    monkeypatch.setattr(retries, "HEALTH_INTERVAL", 0.05)
    monkeypatch.setattr(retries, "HEALTH_TIMEOUT", 0.05)
    answer_health(relay, freeze)
    relay.intercept = lambda _: freeze()
    with pytest.raises(logprobe.LogprobeError, match="stopped answering"):
        scores(model)
    assert len(relay.requests) == 3


@pytest.mark.usefixtures("health_comes_second")
def test_a_request_that_outlives_the_server_s_deadline_is_sent_again(
    relay, model, freeze, monkeypatch
):
    monkeypatch.setattr(retries, "HEALTH_INTERVAL", 0.1)
    answer_health(relay, lambda: {DEADLINE_HEADER: "0.1" if len(relay.requests) == 1 else "600"})
    first(relay, 1, freeze)
    assert scores(model)
    assert len(relay.requests) == 2


def test_a_long_request_to_a_living_server_is_not_cut_off(relay, local, model, monkeypatch):
    monkeypatch.setattr(retries, "HEALTH_INTERVAL", 0.01)
    model._connection._sender._deadline = 0  # until the server tells its own
    asked, told = threading.Semaphore(0), local.http.get("/health").headers[DEADLINE_HEADER]
    assert told == "600"
    answer_health(relay, lambda: asked.release() or {DEADLINE_HEADER: told})

    def outlast_three_questions():
        assert all(asked.acquire(timeout=60) for _ in range(3))

    first(relay, 1, outlast_three_questions)
    assert scores(model)
    assert len(relay.requests) == 1


@pytest.mark.parametrize(
    ("url", "no_proxy", "variable"),
    [
        ("http://[fd00::1]:8000", "fd00::/8", None),
        ("http://[fe00::1]:8000", "fd00::/8", "HTTP_PROXY"),
        ("http://10.1.2.3", "fd00::/8, 10.0.0.0/8", None),
        ("http://a.wren.invalid:8000", "::1,.wren.invalid", None),
        ("http://awren.invalid", "wren.invalid", "HTTP_PROXY"),
        ("http://wren.invalid", "owl.invalid,*", None),
        ("https://wren.invalid", "", "ALL_PROXY"),
        ("http://127.0.0.2", "", None),
        ("http://0.0.0.0:8000", "", None),
    ],
)
def test_which_proxy_a_url_gets(monkeypatch, url, no_proxy, variable):
    values = {"HTTP_PROXY": "127.0.0.1:1", "ALL_PROXY": "socks5://127.0.0.1:2"}
    for name, value in (values | {"NO_PROXY": no_proxy}).items():
        monkeypatch.setenv(name, value)
    assert proxy_for(httpx.URL(url)) == (variable and (variable, values[variable]))


def test_a_proxy_is_used_whatever_else_the_environment_names(relay, local, monkeypatch):
    def as_proxy(request):
        request.asked, request.path = request.path, request.path.removeprefix(REMOTE)

    relay.intercept = as_proxy
    monkeypatch.setenv("HTTP_PROXY", relay.url)
    monkeypatch.setenv("ALL_PROXY", f"socks5://127.0.0.1:{free_port()}")
    monkeypatch.setenv("NO_PROXY", "fd00::/8")
    with logprobe.connect(REMOTE) as model:
        assert model.score("yes", tokens=False).token_count == 1
    assert all(request.asked.startswith(REMOTE) for request in relay.requests)


@pytest.mark.parametrize(
    ("proxy", "words"),
    [("socks5://u:s3cret@{}", "pip install socksio"), ("socks4://u:s3cret@{}", "not an address")],
)
def test_a_proxy_that_cannot_be_used_is_named_in_one_line(monkeypatch, capsys, proxy, words):
    monkeypatch.setitem(sys.modules, "socksio", None)
    monkeypatch.setenv("ALL_PROXY", proxy.format(f"127.0.0.1:{free_port()}"))
    line = failure(capsys, "--url", REMOTE)
    assert line.startswith("logprobe: ALL_PROXY")
    assert words in line
    assert "s3cret" not in line


def test_ssl_cert_file_is_honoured_on_loopback(relay, local, tmp_path, monkeypatch, capsys):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=wren"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    relay.get_request = lambda: (context.wrap_socket(relay.socket.accept()[0], True), None)
    url = relay.url.replace("http", "https")

    assert "CERTIFICATE_VERIFY_FAILED" in failure(capsys, "--url", url)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "absent.pem"))
    assert "Cannot read SSL_CERT_FILE" in failure(capsys, "--url", url)
    assert main(["score", "yes", "--url", local.url]) == 0  # plain HTTP needs no certificate
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert main(["score", "yes", "--url", url]) == 0


def test_a_password_is_sent_and_never_logged(relay, caplog):
    caplog.set_level(logging.DEBUG)
    logprobe.connect(relay.url.replace("//", "//me:s3cret%2F@")).close()
    expected = "Basic " + base64.b64encode(b"me:s3cret/").decode()
    assert {request.headers["authorization"] for request in relay.requests} == {expected}
    assert relay.url in caplog.text
    assert "s3cret" not in caplog.text


@pytest.mark.parametrize(
    ("url", "answer"),
    [
        ("http://me:s3cret@{relay}", (404, {}, b"")),
        ("http://me:s3cret@{relay}", (503, {}, b"")),
        ("http://me:s3cret@{relay}", (200, {}, b"<html>")),
        ("http://me:s3cret@{relay}", (200, {}, {})),
        ("me:s3cret@{closed}", None),
        ("ftp://me:s3cret@{closed}", None),
        ("http://me:s3cret/x@{closed}", None),  # httpx takes it for the port
        ("http://{closed}/s3cret@{closed}", None),  # and here a password's digits
        ("http://me:s3cret@127.0.0.1:99999", None),
    ],
)
def test_a_password_is_in_no_error(relay, url, answer):
    relay.intercept = lambda _: answer
    url = url.format(relay=relay.url.removeprefix("http://"), closed=f"127.0.0.1:{free_port()}")
    with pytest.raises(logprobe.LogprobeError) as raised:
        logprobe.connect(url)
    error = raised.value
    while error is not None:
        assert "s3cret" not in "".join(traceback.format_exception(error))
        error = error.__context__
