"""`/openapi.json` and the page's files."""

import json
import re

import pytest
from jsonschema import Draft202012Validator
from starlette.applications import Starlette
from starlette.testclient import TestClient

from serve_app import web
from serve_app.api.routes import endpoints
from serve_app.settings import Settings

ENDPOINTS = endpoints(
    Settings(models=[{"weight_updates": True}], enable_tokenizer_info_endpoint=True)
)


@pytest.fixture(scope="module")
def http():
    return TestClient(Starlette(routes=web.routes(ENDPOINTS)))


@pytest.fixture(scope="module")
def document(http):
    return http.get("/openapi.json").json()


def test_every_route_is_described(document):
    names = []
    for endpoint in ENDPOINTS:
        for path in endpoint.paths:
            operation = document["paths"][path.replace(":path", "")][endpoint.method.lower()]
            assert operation["summary"], path
            assert ("requestBody" in operation) == (endpoint.method == "POST")
            parameters = [parameter["name"] for parameter in operation.get("parameters", [])]
            assert parameters == re.findall(r"\{(\w+)", path)
            names.append(operation["operationId"])
    assert len(set(names)) == len(names)


def test_schemas_are_valid_and_complete(document):
    schemas = document["components"]["schemas"]
    for schema in schemas.values():
        Draft202012Validator.check_schema(schema)
    assert set(re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(document))) == set(schemas)


@pytest.mark.parametrize(
    ("path", "body", "valid"),
    [
        ("/v1/completions", {"prompt": [[1, 2]], "stop": "x", "logit_bias": {"3": 1}}, True),
        ("/v1/completions", {"prompt": "a", "top_p": 2}, False),
        ("/v1/completions", {}, False),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, True),
        ("/v1/chat/completions", {"messages": [{"role": "", "content": "a"}]}, False),
        ("/v1/choices", {"prompt": "a", "choices": [" b", [5]]}, True),
        ("/v1/choices", {"prompt": "a", "choices": []}, False),
    ],
)
def test_the_document_and_the_server_agree(document, local, path, body, valid):
    schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    validator = Draft202012Validator(schema | {"components": document["components"]})
    assert validator.is_valid(body) == valid
    assert local.send(path, max_tokens=1, **body).status_code == (200 if valid else 400)


def test_only_the_page_and_its_files_are_public(http):
    page = http.get("/")
    assert "default-src 'none'" in page.headers["content-security-policy"]
    files = re.findall(r'"(static/[^"]+)"', page.text)
    [main] = (file for file in files if file.endswith("/main.js"))
    caching = [http.get(path).headers["cache-control"] for path in ("/", f"/{main}")]
    assert caching == ["no-cache", "max-age=31536000, immutable"]
    assert http.get("/static/another_version/main.js").headers["cache-control"] == "no-cache"
    for path in ("/", *(f"/{file}" for file in files)):
        assert web.is_public(path)
        assert http.get(path).status_code == 200
    assert http.get("/static/main.js").headers["content-type"].startswith("text/javascript")
    for path in ("/v1/models", "/openapi.json", "/static/../v1/models", "/static/none.js"):
        assert not web.is_public(path)
