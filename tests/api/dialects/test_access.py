import pytest

from tests.support.local import local_server

TGI = {"inputs": "a", "parameters": {"max_new_tokens": 1}}


@pytest.fixture(scope="module")
def guarded(tiny_folder):
    with local_server(tiny_folder, api_key="wren", max_body_bytes=200) as api:
        yield api


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/completion", {"prompt": "a", "n_predict": 1}),
        ("/generate", TGI),
        ("/generate_stream", TGI),
        ("/", TGI),
    ],
)
def test_the_key_and_the_body_limit_apply_in_the_dialects_shape(guarded, path, body):
    key = {"authorization": "Bearer wren"}
    assert guarded.http.post(path, json=body, headers=key).status_code == 200
    unknown = guarded.http.post(path, json=body)
    large = guarded.http.post(path, json=body | {"padding": " " * 200}, headers=key)
    assert (unknown.status_code, large.status_code) == (401, 413)
    if path == "/completion":
        kinds = [
            (reply.json()["error"]["code"], reply.json()["error"]["type"])
            for reply in (unknown, large)
        ]
        assert kinds == [(401, "authentication_error"), (413, "invalid_request_error")]
    else:
        kinds = [reply.json()["error_type"] for reply in (unknown, large)]
        assert kinds == ["unauthorized", "validation"]
