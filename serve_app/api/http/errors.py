"""OpenAI's error object."""

from collections.abc import Callable
from typing import Literal

import orjson
from starlette.responses import Response
from typing_extensions import TypedDict

from logprobe_workers.messages.errors import RequestError

ErrorType = Literal[
    "invalid_request_error", "authentication_error", "rate_limit_error", "server_error"
]
_TYPES: dict[int, ErrorType] = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class OpenaiErrorDetails(TypedDict):
    message: str
    type: ErrorType
    param: str | None
    code: str | None


class OpenaiError(TypedDict):
    error: OpenaiErrorDetails


def openai_error(error: RequestError) -> OpenaiError:
    kind = (
        "server_error" if error.status >= 500 else _TYPES.get(error.status, "invalid_request_error")
    )
    return {
        "error": OpenaiErrorDetails(
            message=error.message, type=kind, param=error.param, code=error.code
        )
    }


def error_response(
    error: RequestError, format_error: Callable[[RequestError], object] = openai_error
) -> Response:
    content, headers = orjson.dumps(format_error(error)), _HEADERS.get(error.status)
    return Response(content, error.status, headers, "application/json")
