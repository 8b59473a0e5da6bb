"""The two failures that users are meant to read."""

ENGINE_STOPPED = "engine_stopped"  # the engine died with the job, which may be the cause
ENGINE_UNAVAILABLE = "engine_unavailable"  # it had stopped before the job came


class RequestError(Exception):
    """Ends one request. It crosses handles as a value, so Ray neither wraps nor logs it."""

    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message, param, status, code)
        self.message = message
        self.param = param
        self.status = status
        self.code = code

    def __str__(self) -> str:
        return self.message


class StartupError(Exception):
    """The server cannot start; the message is one line that says why."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.split()))


def invalid(param: str, problem: str) -> RequestError:
    """Makes a 400 whose message is the field's path, followed by the `problem`."""
    return RequestError(f"`{param}` {problem}.", param)


def invalid_image(param: str, problem: str) -> RequestError:
    return RequestError(f"`{param}` {problem}.", param, code="invalid_image")


def unsupported(param: str) -> RequestError:
    return RequestError(f"`{param}` is not supported.", param, code="unsupported_parameter")


def too_long(tokens: int | str, window: int, param: str, more: str = "") -> RequestError:
    """Words the error as both Anthropic and OpenAI do, since clients look for those phrases."""
    return RequestError(
        f"The prompt is too long: `{param}` has {tokens} tokens{more}. This model's maximum "
        f"context length is {window} tokens.",
        param,
        code="context_length_exceeded",
    )


def engine_stopped() -> RequestError:
    return RequestError("The engine has stopped.", status=503, code=ENGINE_STOPPED)


def shutting_down() -> RequestError:
    return RequestError("The server is shutting down.", status=503, code="shutting_down")
