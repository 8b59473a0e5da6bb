"""The fields that say how tokens are drawn, and when that ends."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, ValidationInfo

from logprobe_workers.messages.errors import invalid
from logprobe_workers.messages.jobs import Sampling, StopRules
from serve_app.api.dialects.fields.prompts import parse_ids
from serve_app.api.http.body import Body, check_setting, length_at_most
from serve_app.api.planning.requests import Input


def _check_stops(strings: list[str], info: ValidationInfo) -> list[str]:
    longest = max(map(len, strings), default=0)
    check_setting(longest, "max_stop_chars", info, "characters in one string")
    return [string for string in strings if string]


def is_token_id(key: str) -> bool:
    return key.isascii() and key.isdecimal() and len(key) < 12


def _parse_bias(value: Any) -> dict[int, float]:
    if not isinstance(value, dict):
        raise ValueError("must be an object from token ids to numbers")
    for key, bias in value.items():
        if not is_token_id(key):
            raise ValueError(f"{key[:40]!r} is not a token id")
        if type(bias) not in (int, float) or abs(bias) > 100:
            raise ValueError("each bias must be a number from -100 to 100")
    return {int(key): float(bias) for key, bias in value.items()}


StopStrings = Annotated[
    list[str],
    Field(fail_fast=True),
    length_at_most("max_stop_strings", "strings"),
    BeforeValidator(
        lambda value: [value] if isinstance(value, str) else value,
        json_schema_input_type=str | list[str],
    ),
    AfterValidator(_check_stops),
]
LogitBias = Annotated[
    dict[int, float], PlainValidator(_parse_bias, json_schema_input_type=dict[str, float])
]
IdSet = Annotated[
    frozenset[int],
    PlainValidator(
        lambda ids: frozenset(parse_ids(ids).tolist()), json_schema_input_type=list[int]
    ),
]


class SamplerFields(Body):
    temperature: float = Field(1, ge=0, le=100)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0, ge=0, le=1)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    repetition_penalty: float = Field(1, ge=0.01, le=100)
    logit_bias: LogitBias = Field(default_factory=dict)
    allowed_token_ids: IdSet | None = None
    seed: int | None = None
    stop: StopStrings = Field(default_factory=list)
    stop_token_ids: IdSet | None = None
    ignore_eos: bool = False
    min_tokens: int = Field(0, ge=0)
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False


def to_sampling(body: SamplerFields, prefix: str = "") -> Sampling:
    if (allowed := body.allowed_token_ids) is not None and not allowed:
        raise invalid(f"{prefix}allowed_token_ids", "must not be empty")
    return Sampling(
        temperature=body.temperature,
        top_k=max(body.top_k, 0),
        top_p=body.top_p,
        min_p=body.min_p,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        repetition_penalty=body.repetition_penalty,
        logit_bias=tuple(body.logit_bias.items()),
        allowed_ids=None if allowed is None else tuple(allowed),
        seed=body.seed,
    )


def to_stops(body: SamplerFields, max_tokens: Input[int | None], prefix: str = "") -> StopRules:
    if max_tokens.value is not None and body.min_tokens > max_tokens.value:
        name = type(body).model_fields["min_tokens"].alias or "min_tokens"
        limit = f"`{prefix}{max_tokens.param}`, {max_tokens.value}"
        raise invalid(prefix + name, f"is {body.min_tokens}; the limit is {limit}")
    return StopRules(
        tuple(body.stop),
        body.stop_token_ids or frozenset(),
        body.min_tokens,
        body.include_stop_str_in_output,
        body.skip_special_tokens,
    )
