import pytest
from pydantic import ValidationError

from logprobe import cli
from logprobe_workers.messages.errors import RequestError
from serve_app.api.routes import endpoints
from serve_app.settings import Settings
from tests.support.local import local_server

KEY = "wren-and-robin"
ORIGIN = "https://notebook.example"
BEARER = {"authorization": f"Bearer {KEY}"}
SETTINGS = {"api_key": KEY, "allowed_origins": [ORIGIN], "enable_tokenizer_info_endpoint": True}
TABLE = endpoints(Settings(**SETTINGS))
PUBLIC = ("/health", "/v1/health", "/health_generate", "/ready")


@pytest.fixture(scope="module")
def guarded(tiny_folder):
    with local_server(tiny_folder, **SETTINGS) as api:
        yield api


@pytest.mark.parametrize(
    ("endpoint", "path"), [(e, path) for e in TABLE for path in e.paths if path not in PUBLIC]
)
def test_every_route_refuses_in_its_own_shape(guarded, endpoint, path):
    response = guarded.http.request(endpoint.method, path.replace("{model:path}", "x"), json={})
    assert response.status_code == 401
    assert response.headers["www-authenticate"] == "Bearer"
    message = guarded.http.get("/v1/models").json()["error"]["message"]
    error = RequestError(message, status=401, code="invalid_api_key")
    assert response.json() == endpoint.format_error(error)


@pytest.mark.parametrize("path", ["/metrics", "/openapi.json", "/v1/models"])
def test_the_key_opens_what_is_closed_without_it(guarded, path):
    assert guarded.http.get(path).status_code == 401
    assert guarded.http.get(path, headers=BEARER).status_code == 200


def test_only_health_and_the_page_are_public(guarded):
    assert [guarded.http.get(path).status_code for path in PUBLIC] == [200] * len(PUBLIC)
    assert guarded.http.get("/").status_code == 200
    assert guarded.http.post("/", json={"inputs": "The"}).status_code == 401
    assert guarded.http.get("/static/absent.js").status_code == 401


@pytest.mark.parametrize(
    "header",
    [b"Bearer", KEY, f"Basic {KEY}", f"Bearer {KEY[:-1]}", f"Bearer {KEY}x", b"Bearer \xff\xfe"],
)
def test_near_misses_are_refused_before_any_work(guarded, header):
    calls = guarded.workers.tokenizer_calls
    headers = {"authorization": header}
    response = guarded.http.post("/v1/completions", json={"prompt": "The"}, headers=headers)
    assert response.status_code == 401
    assert guarded.workers.tokenizer_calls == calls


def test_the_scheme_may_have_any_case(guarded):
    headers = {"authorization": f"bEARER {KEY}"}
    response = guarded.http.post("/v1/completions", json={"prompt": "The"}, headers=headers)
    assert response.status_code == 200


def preflight(api, origin):
    asks = {"method": "POST", "headers": "authorization"}
    headers = {f"access-control-request-{name}": value for name, value in asks.items()}
    return api.http.options("/v1/completions", headers=headers | {"origin": origin})


def test_cors_is_off_by_default(local):
    for response in preflight(local, ORIGIN), local.http.get("/health", headers={"origin": ORIGIN}):
        assert not [name for name in response.headers if name.startswith("access-control")]


def test_cors_admits_only_the_named_origins(guarded):
    allowed = preflight(guarded, ORIGIN)
    assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (200, ORIGIN)
    other = preflight(guarded, "https://other.example")
    assert (other.status_code, other.headers.get("access-control-allow-origin")) == (403, None)
    refusal = guarded.http.get("/v1/models", headers={"origin": ORIGIN})
    assert (refusal.status_code, refusal.headers["access-control-allow-origin"]) == (401, ORIGIN)


def test_the_key_comes_from_the_flag_or_else_the_environment(monkeypatch):
    def key(*flags):
        settings, _, _ = cli.read_arguments(cli.create_parser().parse_args(["serve", *flags]))
        assert KEY not in repr(settings)
        return settings.api_key.get_secret_value()

    monkeypatch.setenv("LOGPROBE_API_KEY", "from-outside")
    assert key() == "from-outside"
    assert key("--api-key", KEY) == KEY


def test_a_key_that_only_the_ingress_node_has_is_enforced(tiny_folder, monkeypatch):
    monkeypatch.setenv("LOGPROBE_API_KEY", KEY)
    with local_server(tiny_folder, api_key=None) as api:
        assert api.http.get("/v1/models").status_code == 401
        assert api.http.get("/v1/models", headers=BEARER).status_code == 200


def test_an_empty_key_is_an_error_not_an_open_door():
    with pytest.raises(ValidationError):
        Settings(api_key="")
