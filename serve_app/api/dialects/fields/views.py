"""The fields that ask for views of the distribution."""

from typing import Annotated

from pydantic import Field, StrictInt, StrictStr

from logprobe_workers.messages.jobs import Views
from serve_app.api.dialects.fields.base import ModelFields
from serve_app.api.http.body import at_most, length_at_most
from serve_app.api.planning.requests import Input, ViewsRequest

Int64 = Annotated[StrictInt, Field(ge=-(2**63), lt=2**63)]
LogprobsTemperature = Annotated[float, Field(gt=0, le=100)]
TopLogprobs = Annotated[int, Field(ge=0), at_most("max_top_logprobs")]  # as objects in JSON
TopK = Annotated[int, Field(ge=0), at_most("max_top_k")]  # as columns


class ViewFields(ModelFields):
    token_details: bool = False
    top_p: float = Field(1, ge=0, le=1)
    top_p_logprobs: bool = False
    nucleus_p: float | None = Field(None, ge=0, le=1)
    watch_tokens: Annotated[
        list[Int64 | StrictStr], Field(fail_fast=True), length_at_most("max_watch_tokens", "tokens")
    ] = Field(default_factory=list)

    @property
    def asks_for_views(self) -> bool:
        return self.token_details or self.top_p_logprobs or bool(self.watch_tokens)


def to_views(body: ViewFields, top_k: int, temperature: float = 1) -> ViewsRequest:
    nucleus_p = body.top_p if body.nucleus_p is None else body.nucleus_p
    views = Views(
        top_k=top_k,
        ranks=body.token_details,
        entropy=body.token_details,
        nucleus_p=nucleus_p if body.top_p_logprobs else None,
        extra_ranks=bool(body.watch_tokens),
        temperature=temperature,
    )
    return ViewsRequest(views, (Input(body.watch_tokens, "watch_tokens"),))
