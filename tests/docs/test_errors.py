"""docs/errors.md against the errors that the source can raise."""

import ast
import inspect
import json
import re
import typing

from logprobe_workers.messages.errors import ENGINE_UNAVAILABLE, RequestError
from serve_app.api.dialects import llamacpp_output, tgi
from serve_app.api.dialects.llamacpp_output import LlamaErrorDetails
from serve_app.api.dialects.response_types import ResponseFailure
from serve_app.api.dialects.tgi import TgiError
from serve_app.api.http.errors import OpenaiErrorDetails, openai_error
from tests.docs.source import ROOT, nodes, value_of

PAGE = (ROOT / "docs/errors.md").read_text()
PASSED_ON = {("error.status",), ("error.code",), ("self.status",), ("self.code",)}
FROM_STARLETTE = ("raised.status_code",)


def raised():
    """The status and code of every `RequestError` that is not a copy of another."""
    found = set()
    for call in nodes(ast.Call):
        if getattr(call.func, "id", None) == "RequestError":
            named = {keyword.arg: value_of(keyword.value) for keyword in call.keywords}
            given = inspect.signature(RequestError).bind(*map(value_of, call.args), **named)
            given.apply_defaults()
            found.add((given.arguments["status"], given.arguments["code"]))
    return {pair for pair in found if not PASSED_ON.issuperset(pair)}


def choices(shape, key):
    return set(typing.get_args(shape.__annotations__[key]))


def test_the_table_of_codes_is_the_source_s():
    listed = re.findall(r"^\| `(\w+)` \| (\d+) \|", PAGE, re.MULTILINE)
    # The gateway always tries that one again itself.
    received = {(s, code) for s, code in raised() if code not in (None, ENGINE_UNAVAILABLE)}
    assert {(int(status), code) for code, status in listed} == received


def test_the_table_of_statuses_is_the_source_s(local):
    routing = {local.http.get(path).status_code for path in ("/nowhere", "/v1/completions")}
    statuses = {status for status, _ in raised()} - {FROM_STARLETTE} | routing
    listed = re.findall(r"^\| (\d+) \| `(\w+)` \|", PAGE, re.MULTILINE)
    assert {int(status): kind for status, kind in listed} == {
        status: openai_error(RequestError("", status=status))["error"]["type"]
        for status in statuses
    }


def test_the_example_is_real(local):
    [example] = re.findall(r"```json\n(.*?)```", PAGE, re.DOTALL)
    assert local.send("/v1/completions", prompt="a", suffix="b").json() == json.loads(example)


def test_each_dialect_s_kinds_of_error_are_in_the_page_and_in_openapi():
    errors = [RequestError("", None, *pair) for pair in raised() if pair[0] != FROM_STARLETTE]
    openais = {openai_error(error)["error"]["type"] for error in errors}
    llamas = {llamacpp_output.format_error(error)["error"]["type"] for error in errors}
    tgis = {tgi.format_error(error)["error_type"] for error in errors}
    assert openais == choices(OpenaiErrorDetails, "type")
    assert llamas == choices(LlamaErrorDetails, "type")
    assert tgis == choices(TgiError, "error_type")
    assert llamas | tgis | choices(ResponseFailure, "code") <= set(re.findall(r"`(\w+)`", PAGE))
