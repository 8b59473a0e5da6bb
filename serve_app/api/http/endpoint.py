"""What a route is, and the kinds of reply that its handler can return besides JSON."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeVar, cast, get_type_hints

from logprobe_workers.messages.errors import RequestError
from serve_app.api.http.body import Body
from serve_app.api.http.errors import openai_error
from serve_app.api.planning.service import Service
from serve_app.api.replies.lazy_json import Json

Query = dict[str, str]  # the path and query parameters of a GET
Event = TypeVar("Event", covariant=True)


@dataclass(frozen=True)
class EventStream(Generic[Event]):
    """Server-sent events, in batches that leave together. The response begins with the
    first batch, so an error before it still gets its own status."""

    batches: AsyncGenerator[Iterable[Event], None]
    ends_with_done: bool = True
    format_error: Callable[[RequestError], Event] | None = None  # by default as the route does
    names_events: bool = False  # each gets an `event:` line with its `type`


@dataclass(frozen=True)
class Document:
    """A reply that is not JSON. A subclass's docstring describes it in `/openapi.json`."""

    media_type: ClassVar[str]
    parts: list[memoryview]


@dataclass(frozen=True)
class Upload:
    """A request whose body is not JSON."""

    query: Query
    content: bytes


@dataclass(frozen=True)
class Endpoint:
    """A route, described by its handler's annotations. One that takes a `Body` or an `Upload`
    answers POST, and one that takes a `Query` GET. The return type is the reply's schema."""

    paths: tuple[str, ...]
    handler: Callable[[Any, Service], Awaitable[object]]
    format_error: Callable[[RequestError], object] = openai_error
    # Another dialect's route at the same path, and which bodies are its.
    alternative: "tuple[Callable[[Json], bool], Endpoint] | None" = None
    # It takes no place in the backlog, which a pause fills. Its fields may also be in the query.
    is_control: bool = False

    def for_body(self, data: Json) -> "Endpoint":
        return self.alternative[1] if self.alternative and self.alternative[0](data) else self

    @cached_property
    def takes(self) -> object:
        return next(iter(get_type_hints(self.handler).values()), Query)

    @cached_property
    def schema(self) -> type[Body] | None:
        return None if self.takes in (Query, Upload) else cast(type[Body], self.takes)

    @property
    def method(self) -> str:
        return "GET" if self.takes == Query else "POST"
