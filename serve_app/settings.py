"""The validated settings behind both `logprobe serve` and `config.yaml`."""

from typing import Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from workers.options import ModelOptions


class ModelSettings(ModelOptions):
    served_model_name: str | None = Field(
        None, min_length=1, description="the name that requests use (default: the model's)"
    )

    @property
    def name(self) -> str:
        return self.served_model_name or self.model

    def options(self, **changes: object) -> ModelOptions:
        """The part of these settings that the workers see."""
        return ModelOptions(**self.model_dump(include=set(ModelOptions.model_fields)) | changes)


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    models: list[ModelSettings] = Field([ModelSettings()], min_length=1)
    strict_openai: bool = Field(
        False, description="refuse unknown request fields, and add none to OpenAI's replies"
    )
    enable_tokenizer_info_endpoint: bool = Field(False, description="serve GET /tokenizer_info")
    request_timeout: float = Field(600, gt=0, description="seconds until a request gets 503")
    max_body_bytes: int = Field(32 << 20, ge=1, description="size of a request body")
    max_json_depth: int = Field(64, ge=4, le=200, description="nesting of a request body")
    max_text_chars: int = Field(2_000_000, ge=1, description="characters of one text to tokenise")
    max_prompts: int = Field(2048, ge=1, description="prompts or questions in a request")
    max_n: int = Field(128, ge=1, description="samples per prompt")
    max_stop_strings: int = Field(64, ge=0, description="stop strings in a request")
    max_stop_chars: int = Field(1024, ge=1, description="characters of one stop string")
    max_top_logprobs: int = Field(256, ge=1, description="alternatives per position")
    max_choices: int = Field(1024, ge=1, description="choices per question")
    max_search_nodes: int = Field(8192, ge=1, description="`max_nodes` of a tokenization search")
    max_watch_tokens: int = Field(1024, ge=0, description="watched tokens in a request")
    max_grammar_bytes: int = Field(128 << 10, ge=1, description="size of a schema or regex")
    max_reported_values: int = Field(5_000_000, ge=1, description="logprobs in one reply")

    @model_validator(mode="after")
    def _names_differ(self) -> Self:
        names = [model.name for model in self.models]
        if len(set(names)) < len(names):
            raise ValueError("two models have the same name; set served_model_name")
        return self
