"""The request fields that say how tokens are drawn, and when that ends."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainValidator

from logprobe_workers.messages.errors import RequestError
from logprobe_workers.messages.jobs import Sampling, StopRules
from serve_app.api.fields.body import Body, check_limit
from serve_app.api.fields.prompts import TokenIds, check_ids
from serve_app.api.planning.service import ServedModel, Service

StopStrings = Annotated[
    list[str],
    Field(fail_fast=True),
    BeforeValidator(
        lambda value: [value] if isinstance(value, str) else value,
        json_schema_input_type=str | list[str],
    ),
]


def _parse_bias(value: Any) -> dict[int, float]:
    if not isinstance(value, dict):
        raise ValueError("must be an object from token ids to numbers")
    for key, bias in value.items():
        if not (key.isascii() and key.isdecimal() and len(key) < 12):
            raise ValueError(f"{key[:40]!r} is not a token id")
        if type(bias) not in (int, float) or abs(bias) > 100:
            raise ValueError("each bias must be a number from -100 to 100")
    return {int(key): float(bias) for key, bias in value.items()}


LogitBias = Annotated[
    dict[int, float], PlainValidator(_parse_bias, json_schema_input_type=dict[str, float])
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
    allowed_token_ids: TokenIds | None = None
    seed: int | None = None
    stop: StopStrings = Field(default_factory=list)
    stop_token_ids: TokenIds | None = None
    ignore_eos: bool = False
    min_tokens: int = Field(0, ge=0)
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False

    def sampling(self, model: ServedModel) -> Sampling:
        check_ids(list(self.logit_bias), model, "logit_bias")
        allowed = None
        if self.allowed_token_ids is not None:
            if not len(self.allowed_token_ids):
                raise RequestError("`allowed_token_ids` must not be empty.", "allowed_token_ids")
            check_ids(self.allowed_token_ids, model, "allowed_token_ids")
            allowed = tuple(set(self.allowed_token_ids.tolist()))
        return Sampling(
            temperature=self.temperature,
            top_k=max(self.top_k, 0),
            top_p=self.top_p,
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias=tuple(self.logit_bias.items()),
            allowed_ids=allowed,
            seed=self.seed,
        )

    def stop_rules(self, model: ServedModel, service: Service) -> StopRules:
        token_ids = frozenset() if self.ignore_eos else model.vocabulary.eos_ids
        if self.stop_token_ids is not None:
            check_ids(self.stop_token_ids, model, "stop_token_ids")
            token_ids |= set(self.stop_token_ids.tolist())
        return StopRules(
            checked_stop_strings(self.stop, service),
            token_ids,
            self.min_tokens,
            self.include_stop_str_in_output,
            self.skip_special_tokens,
        )


def checked_stop_strings(strings: list[str], service: Service) -> tuple[str, ...]:
    check_limit(len(strings), service.settings.max_stop_strings, "stop", "strings")
    longest = max(map(len, strings), default=0)
    check_limit(longest, service.settings.max_stop_chars, "stop", "characters in one string")
    return tuple(string for string in strings if string)
