"""The base of request bodies. Whatever is wrong with one becomes a `RequestError` with its path."""

from collections.abc import Iterator
from functools import cache
from typing import Any, ClassVar, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from logprobe_workers.messages.errors import RequestError, invalid, unsupported
from serve_app.api.replies.lazy_json import Json
from serve_app.settings import Settings

# Fields that would change the result, with the values at which they would not.
NeutralValues = dict[str, tuple[object, ...]]


class FieldError(ValueError):
    """A validator's refusal, worded to follow the field's path. `inner` continues that path."""

    def __init__(self, problem: str, inner: str = "") -> None:
        super().__init__(problem)
        self.inner = inner

    def at(self, param: str) -> RequestError:
        return invalid(param, str(self))


class UnsupportedField(FieldError):
    def __init__(self, inner: str = "") -> None:
        super().__init__("is not supported", inner)

    def at(self, param: str) -> RequestError:
        return unsupported(param)


class Fields(BaseModel):
    """A JSON object in which null means absent, with lists of the fields to ignore or refuse."""

    model_config = ConfigDict(allow_inf_nan=False, arbitrary_types_allowed=True)
    without_effect: ClassVar[frozenset[str]] = frozenset()
    unsupported: ClassVar[NeutralValues] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_refuse_unsupported(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        data = {name: value for name, value in data.items() if value is not None}
        for name in data if cls.unsupported else ():
            is_refused = name in cls.unsupported and data[name] not in cls.unsupported[name]
            if is_refused and name not in cls.model_fields:
                raise UnsupportedField(f".{name}")
        return data

    def ignored_inside(self, data: Json) -> Iterator[str]:
        """Names the ignored fields of the objects within this one, which was made from `data`."""
        for name, given in data.items():
            parsed = vars(self).get(name)
            if isinstance(parsed, Fields) and given is not None:
                parsed, given = [parsed], [given]
            is_nested = isinstance(parsed, list) and parsed and isinstance(parsed[0], Fields)
            if is_nested and isinstance(given, list):
                for inner, inner_data in zip(parsed or (), given, strict=True):
                    known = _known_names(inner.__class__)
                    yield from (f"{name}.{key}" for key in inner_data if key not in known)
                    yield from (f"{name}.{key}" for key in inner.ignored_inside(inner_data))


class Body(Fields):
    """A request body, or an object of sampling parameters that counts as part of its top level."""

    @classmethod
    def unknown_fields(cls, data: Json) -> Iterator[str]:
        known = _known_names(cls)
        for name, value in data.items():
            if name not in known:
                yield name
            elif isinstance(value, dict) and name in cls.model_fields:
                kind = cls.model_fields[name].annotation
                if isinstance(kind, type) and issubclass(kind, Body):
                    yield from (f"{name}.{key}" for key in kind.unknown_fields(value))


@cache
def _known_names(kind: Any) -> frozenset[str]:
    fields = (field.alias or name for name, field in kind.model_fields.items())
    return frozenset([*fields, *kind.without_effect, *kind.unsupported])


Schema = TypeVar("Schema", bound=BaseModel)


def validate(
    schema: type[Schema], data: Json, settings: Settings | None = None, path: str = ""
) -> Schema:
    """Validates `data`, which lies at `path`, and holds it to the limits of any `settings`."""
    try:
        return schema.model_validate(data, context=settings)
    except ValidationError as error:
        first = error.errors(include_input=False, include_url=False)[0]
    path += "".join(f"[{p}]" if isinstance(p, int) else f".{p[:64]}" for p in first["loc"])
    if isinstance(cause := first.get("ctx", {}).get("error"), FieldError):
        raise cause.at((path + cause.inner).lstrip("."))
    param, reason = path.lstrip("."), first["msg"].removeprefix("Value error, ")[:300]
    if problem := {"missing": "is required", "model_type": "must be an object"}.get(first["type"]):
        raise invalid(param, problem)
    raise RequestError(f"`{param}`: {reason}." if param else f"{reason}.", param or None)


def check_setting(count: int, setting: str, info: ValidationInfo, unit: str = "") -> None:
    """Refuses, within a validator, a `count` above the limit of that name in the settings."""
    if info.context is not None and count > (limit := getattr(info.context, setting)):
        amount = f"has {count} {unit}" if unit else f"is {count}"
        raise FieldError(f"{amount}; the limit is {limit}")


def at_most(setting: str) -> AfterValidator:
    """Limits a number."""

    def check(number: int, info: ValidationInfo) -> int:
        check_setting(number, setting, info)
        return number

    return AfterValidator(check)


def length_at_most(setting: str, unit: str) -> BeforeValidator:
    """Limits the length of a list, before any of its items is validated."""

    def check(items: Any, info: ValidationInfo) -> Any:
        check_setting(len(items) if isinstance(items, list) else 0, setting, info, unit)
        return items

    return BeforeValidator(check)


def refuse_inside(items: Any, options: set[str]) -> Any:
    """Returns a list that is not yet validated, unless an item sets one of the body's `options`.
    Ignoring an option in the wrong place would give plausible, wrong numbers."""
    for index, item in enumerate(items) if isinstance(items, list) else ():
        for name in options.intersection(item) if isinstance(item, dict) else ():
            if item[name] is not None:
                raise FieldError("belongs at the top level of the request", f"[{index}].{name}")
    return items
