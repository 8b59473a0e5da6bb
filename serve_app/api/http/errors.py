"""OpenAI's error object."""

from typing import Any

from logprobe_workers.messages.errors import RequestError

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


def openai_error(error: RequestError) -> dict[str, Any]:
    usual = "server_error" if error.status >= 500 else "invalid_request_error"
    return {
        "error": {
            "message": error.message,
            "type": _TYPES.get(error.status, usual),
            "param": error.param,
            "code": error.code,
        }
    }


def error_headers(error: RequestError) -> dict[str, str]:
    return _HEADERS.get(error.status, {})
