"""The two failures that users are meant to read."""

from collections.abc import Iterator
from contextlib import contextmanager

ENGINE_STOPPED = "engine_stopped"  # while it had the job, which may be why
ENGINE_UNAVAILABLE = "engine_unavailable"  # before the job came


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

    def within(self, item: str) -> "RequestError":
        """The same, said of one item in a list."""
        param = item if self.param is None else f"{item}.{self.param}"
        return RequestError(f"`{item}`: {self.message}", param, self.status, self.code)


class StartupError(Exception):
    """The server cannot start; the message is one line that says why."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.split()))


@contextmanager
def naming_item(param: str, place: int | None) -> Iterator[None]:
    """A refusal then says which of several prompts it is about. A lone one has no place."""
    try:
        yield
    except RequestError as error:
        if place is None:
            raise
        message = f"{error.message} This is about `{param}[{place}]`."
        raise RequestError(message, error.param, error.status, error.code) from None


def too_long(tokens: int | str, window: int, param: str, more: str = "") -> RequestError:
    """Clients tell this error by the wording of Anthropic's and of OpenAI's."""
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
