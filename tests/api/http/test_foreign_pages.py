"""What a page that the user visits can make their browser send."""

import pytest
from pydantic import ValidationError
from starlette.testclient import TestClient

from logprobe_workers.messages.errors import RequestError
from serve_app import web
from serve_app.api.app import create_app
from serve_app.api.planning.service import Service
from serve_app.api.routes import endpoints
from serve_app.settings import KEY_VARIABLE, Settings

EVIL = "https://evil.example"
ROUTES = [(endpoint, path) for endpoint in endpoints(Settings()) for path in endpoint.paths]
FOREIGN = [("origin", EVIL, "origin_not_allowed"), ("host", "evil.example", "host_not_allowed")]


@pytest.fixture
def status(monkeypatch):
    """That of `/health` under some headers, on a server with some settings."""
    monkeypatch.delenv(KEY_VARIABLE, raising=False)

    def ask(headers, on_loopback=True, **settings):
        app = create_app(Service(Settings(**settings), {}), web, on_loopback=on_loopback)
        return TestClient(app, "http://127.0.0.1:8000").get("/health", headers=headers).status_code

    return ask


def test_a_foreign_page_s_post_does_no_work_and_curl_s_is_served(local):
    def post(**headers):
        return local.http.post("/v1/completions", content='{"prompt": "The"}', headers=headers)

    calls = local.workers.tokenizer_calls
    assert post(origin=EVIL, **{"content-type": "text/plain"}).status_code == 403
    assert local.workers.tokenizer_calls == calls
    assert post(**{"content-type": "application/x-www-form-urlencoded"}).status_code == 200
    assert post(origin=local.url).status_code == 200


@pytest.mark.parametrize(("header", "value", "code"), FOREIGN)
def test_every_route_refuses_in_its_own_shape(local, header, value, code):
    def ask(method, path):
        return local.http.request(method, path, json={}, headers={header: value})

    for path in ("/", "/metrics", "/openapi.json", "/static/main.js", "/absent"):
        refusal = ask("GET", path).json()["error"]
        assert refusal["code"] == code
    assert f"allowed_{header}s" in refusal["message"]
    error = RequestError(refusal["message"], status=403, code=code)
    for endpoint, path in ROUTES:
        response = ask(endpoint.method, path.replace("{model:path}", "x"))
        assert (response.status_code, response.json()) == (403, endpoint.format_error(error))


@pytest.mark.parametrize(
    ("origin", "host", "site", "expected"),
    [
        ("http://localhost:8000", "localhost:8000", None, 200),
        ("http://[::1]:8000", "[::1]:8000", None, 200),
        ("http://localhost:8888", "localhost:8000", None, 403),
        ("http://localhost:8888", "localhost:8000", "same-site", 403),
        ("null", "localhost:8000", None, 403),  # a sandboxed frame, or a file
        ("null", "localhost:8000", "cross-site", 403),
        ("", "localhost:8000", None, 403),
        ("https://llm.example.evil.example", "llm.example", None, 403),
        ("https://llm.example", "llm.example", None, 200),  # a proxy ends TLS
        ("https://llm.example", "LLM.example:443", None, 200),
        ("https://llm.example", "127.0.0.1:8000", "same-origin", 200),  # and rewrites `Host`
        ("http://llm.example", "llm.example", "cross-site", 403),
    ],
)
def test_which_origin_is_the_server_s_own(status, origin, host, site, expected):
    headers = {"origin": origin, "host": host} | ({"sec-fetch-site": site} if site else {})
    assert status(headers, api_key="wren") == expected


def test_an_allowed_origin_is_served(status):
    headers = {"origin": EVIL, "sec-fetch-site": "cross-site"}
    allowed = [EVIL], ["*"], ["https://other.example"]
    assert [status(headers, allowed_origins=own) for own in allowed] == [200, 200, 403]


@pytest.mark.parametrize(
    ("host", "expected"),
    [
        *((own, 200) for own in ("localhost", "LOCALHOST.:9", "a.localhost:80", "127.0.0.2:1")),
        *((own, 200) for own in ("[::1]:8000", "0.0.0.0:8000", "llm.example:443", "a.b.example")),
        *((own, 403) for own in ("localhost.evil.example", "127.0.0.1.evil.example:8000")),
        *((own, 403) for own in ("notlocalhost", "allm.example", "b.example", "[", "")),
    ],
)
def test_which_names_a_keyless_server_answers_under(status, host, expected):
    assert status({"host": host}, allowed_hosts=["LLM.example", "*.b.example"]) == expected


def test_a_rebound_name_is_refused_though_the_browser_takes_it_for_the_same_origin(status):
    headers = {"host": "evil.example:8000", "origin": "http://evil.example:8000"}
    assert status(headers | {"sec-fetch-site": "same-origin"}) == 403


def test_any_name_will_do_with_a_key_or_on_a_server_that_is_open_on_purpose(status):
    pod = {"host": "10.1.2.3:8000"}
    assert status(pod, api_key="wren") == status(pod, on_loopback=False, allow_keyless=True) == 200
    assert status(pod, allow_keyless=True) == 403
    assert status(pod, on_loopback=False, allow_keyless=True, allowed_hosts=["llm"]) == 403


@pytest.mark.parametrize("host", ["llm.example:443", "https://llm.example:443", "[::2]", ""])
def test_an_allowed_host_that_could_never_match_is_an_error(host):
    with pytest.raises(ValidationError, match="allowed_hosts"):
        Settings(allowed_hosts=[host])
