"""The fields of every body that runs a model."""

from pydantic import Field

from serve_app.api.http.body import Body


class ModelFields(Body):
    model: str | None = None
    cache_salt: str | None = Field(None, max_length=1024)
    prompt_cache_key: str | None = Field(None, max_length=1024)

    without_effect = frozenset(
        {
            *("user", "store", "metadata", "service_tier", "safety_identifier", "prediction"),
            *("parallel_tool_calls", "prompt_cache_retention", "prompt_cache_options"),
        }
    )

    @property
    def salt(self) -> str:
        return self.cache_salt or self.prompt_cache_key or ""
