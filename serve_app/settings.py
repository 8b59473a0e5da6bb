"""The validated settings behind both `logprobe serve` and `config.yaml`."""

import ipaddress
import logging
import os
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, SecretStr, field_validator, model_validator

from logprobe_workers.machine import available_cores
from logprobe_workers.messages.images import USUAL_MAX_PIXELS
from logprobe_workers.messages.options import ModelOptions

logger = logging.getLogger(__name__)

KEY_VARIABLE = "LOGPROBE_API_KEY"
DEADLINE_HEADER = "x-request-timeout"  # in replies; it holds `request_timeout`
DEFAULT_REQUEST_TIMEOUT: float = 600
LONGEST_ADAPTER_NAME = 256
_PILLOWS_MAX_PIXELS = 178_956_970  # it opens no larger image
_TEMPLATES = ("chat_template", "response_template", "rerank_template", "rerank_tokens")

LogprobsMode = Literal["raw_logprobs", "processed_logprobs"]
AdapterName = Annotated[str, Field(min_length=1, max_length=LONGEST_ADAPTER_NAME)]


def key_from_environment() -> SecretStr | None:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    return SecretStr(key) if key else None


def _replicas_for_every(cores: int) -> int:
    """The default limit on ingress or tokenizer replicas, each of which uses one core at most."""
    return max(1, min(available_cores() // cores, 8))


class ModelSettings(ModelOptions):
    served_model_name: str | None = Field(
        None, min_length=1, description="the name that requests use (default: the model's)"
    )
    min_replicas: int = Field(1, ge=0, description="fewest engine replicas; 0 frees an idle model")
    max_replicas: int | None = Field(
        None, ge=1, description="most engine replicas (default: min_replicas, at least 1)"
    )
    target_requests: float = Field(32, gt=0, description="requests per replica to scale for")
    target_backlog_tokens: int = Field(
        32_768, ge=1, description="waiting prompt tokens per replica to scale for"
    )
    upscale_delay: float = Field(10, ge=0, description="seconds of overload before scaling up")
    downscale_delay: float = Field(300, ge=0, description="seconds of slack before scaling down")
    max_tokenizer_replicas: int = Field(
        default_factory=lambda: _replicas_for_every(8),
        ge=1,
        description="most tokenizer replicas (default: one for every 8 cores, up to 8)",
    )
    step_timeout: float = Field(
        300, gt=0, description="seconds in one engine step until the replica is replaced"
    )
    lora_modules: list[str] = Field([], description="LoRA adapters to serve, each as NAME=FOLDER")

    @field_validator("lora_modules")
    @classmethod
    def _each_has_a_name_and_a_folder(cls, modules: list[str]) -> list[str]:
        for name, _, folder in (module.partition("=") for module in modules):
            if not (0 < len(name) <= LONGEST_ADAPTER_NAME and folder):
                raise ValueError("each adapter must be NAME=FOLDER")
        return modules

    @model_validator(mode="after")
    def _bounds_are_in_order(self) -> Self:
        if self.min_replicas > self.most_replicas:
            raise ValueError("min_replicas is above max_replicas")
        return self

    @property
    def name(self) -> str:
        return self.served_model_name or self.model

    @property
    def adapter_folders(self) -> dict[str, str]:
        parts = (module.partition("=") for module in self.lora_modules)
        return {name: os.path.expanduser(folder) for name, _, folder in parts}

    @property
    def most_replicas(self) -> int:
        return self.max_replicas or max(self.min_replicas, 1)

    def uses_gpu(self, cluster_has_gpu: bool) -> bool:
        return self.device == "cuda" or (self.device == "auto" and cluster_has_gpu)

    def options(self, **changes: object) -> ModelOptions:
        """The part of these settings that the workers see."""
        fields = self.model_dump(include=set(ModelOptions.model_fields))
        return ModelOptions.model_validate(fields | changes)

    # Each kind of replica gets only what concerns it, so that no other change restarts it.
    def tokenizer_options(self) -> ModelOptions:
        names = {"model", "revision", "tokenizer", "max_model_len", "trust_remote_code"}
        return ModelOptions.model_validate(self.model_dump(include=names | set(_TEMPLATES)))

    def engine_options(self, on_gpu: bool) -> ModelOptions:
        return self.options(**dict.fromkeys(_TEMPLATES), device=self.device if on_gpu else "cpu")


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    models: list[ModelSettings] = Field([ModelSettings.model_validate({})], min_length=1)
    strict_openai: bool = Field(
        False, description="refuse unknown top-level fields, and add none to OpenAI's replies"
    )
    enable_tokenizer_info_endpoint: bool = Field(False, description="serve GET /tokenizer_info")
    temper_prompt_logprobs: bool = Field(
        False,
        description="a request's temperature also tempers its prompt_logprobs, as TRL assumes",
    )
    logprobs_mode: LogprobsMode = Field(
        "raw_logprobs",
        description="generated tokens' values unless a request says: the model's own, or the "
        "sampler's",
    )
    return_sampling_mask: bool = Field(
        False, description="/inference/v1/generate gives sampling masks unless a request says"
    )
    wait_when_full: bool = Field(
        False, description="a request that would get 429 waits for room, until its deadline"
    )
    lora_root: str | None = Field(
        None, min_length=1, description="folder from which requests may load LoRA adapters"
    )
    max_loras: int = Field(
        64, ge=1, description="LoRA adapters of a model, beyond which a request cannot load another"
    )
    weights_root: str | None = Field(
        None, min_length=1, description="folder from which requests may update a model's weights"
    )
    trainer_hosts: list[str] = Field(
        [],
        description="addresses besides loopback where a trainer's process group may be",
    )
    api_key: SecretStr | None = Field(
        default_factory=key_from_environment,
        min_length=1,
        description=f"key that requests must bear (default: ${KEY_VARIABLE})",
    )
    allow_keyless: bool = Field(
        False, description="listen beyond loopback with no API key, for whoever can reach the port"
    )
    allowed_origins: list[str] = Field([], description="origins whose pages may call the API")
    allowed_hosts: list[str] = Field(
        [], description="further names under which a server with no API key answers"
    )
    log_requests: Literal["all", "errors"] = Field("all", description="requests to log a line for")
    max_ingress_replicas: int = Field(
        default_factory=lambda: _replicas_for_every(4),
        ge=1,
        description="most replicas of the HTTP layer (default: one for every 4 cores, up to 8)",
    )
    drain_timeout: float = Field(
        60, ge=0, le=86_400, description="seconds for running requests to finish after SIGTERM"
    )
    request_timeout: float = Field(
        DEFAULT_REQUEST_TIMEOUT,
        gt=0,
        allow_inf_nan=False,
        description="seconds until a request gets 503",
    )
    max_backlog_requests: int = Field(
        1024, ge=1, description="unfinished requests per ingress replica, beyond which is 429"
    )
    max_backlog_tokens: int = Field(
        4_000_000,
        ge=1,
        description="a model's unfinished prompt tokens per ingress replica, beyond which is 429",
    )
    max_body_bytes: int = Field(32 << 20, ge=1, description="bytes of a request body")
    max_bucket_bytes: int = Field(
        256 << 20, ge=1, description="bytes of one bucket of an update of the weights"
    )
    max_buckets: int = Field(16_384, ge=1, description="buckets of one update of the weights")
    max_json_depth: int = Field(64, ge=4, le=200, description="nesting of a request body")
    max_text_chars: int = Field(2_000_000, ge=1, description="characters of one text to tokenise")
    max_prompts: int = Field(
        2048, ge=1, description="prompts, items, questions, sequences or documents in a request"
    )
    max_images: int = Field(
        16, ge=0, description="images in one prompt, and different images in a request"
    )
    max_image_pixels: int = Field(
        USUAL_MAX_PIXELS, ge=1, le=_PILLOWS_MAX_PIXELS, description="pixels of one image"
    )
    max_n: int = Field(128, ge=1, description="samples per prompt: `n` and `best_of`")
    max_stop_strings: int = Field(64, ge=0, description="stop strings in a request")
    max_stop_chars: int = Field(1024, ge=1, description="characters of one stop string")
    max_top_logprobs: int = Field(
        256, ge=1, description="alternatives per position, and the listed part of a nucleus"
    )
    max_top_k: int = Field(
        1024, ge=1, description="alternatives per position on /v1/logprobs and SGLang's route"
    )
    max_choices: int = Field(1024, ge=1, description="choices per question")
    max_search_nodes: int = Field(8192, ge=1, description="`max_nodes` of a tokenization search")
    max_watch_tokens: int = Field(
        1024, ge=0, description="watched tokens, or ids in any other list for one position"
    )
    max_group_ids: int = Field(262_144, ge=1, description="ids in all `groups` of a request")
    max_grammar_bytes: int = Field(
        128 << 10,
        ge=1,
        description="bytes of a schema, regex or list of choices, or of the tools' schemas",
    )
    max_reported_values: int = Field(
        16_000_000,
        ge=1,
        description="positions times values per position that a JSON reply could hold",
    )
    max_binary_bytes: int = Field(
        256 << 20, ge=1, description="bytes of values in a safetensors or base64 reply"
    )

    @field_validator("allowed_hosts")
    @classmethod
    def _each_is_a_bare_name(cls, hosts: list[str]) -> list[str]:
        # An IPv6 address has several colons.
        if any(not host or host.count(":") == 1 or "/" in host or "[" in host for host in hosts):
            raise ValueError("each host must be a name or address, without scheme or port")
        return hosts

    @model_validator(mode="after")
    def _names_differ(self) -> Self:
        names = [model.name for model in self.models]
        if len(set(names)) < len(names):
            raise ValueError("two models have the same name; set served_model_name")
        names += [pair.partition("=")[0] for model in self.models for pair in model.lora_modules]
        if len(set(names)) < len(names):
            raise ValueError("lora_modules: an adapter has the name of a model or another adapter")
        return self

    @model_validator(mode="after")
    def _updates_are_on_if_used(self) -> Self:
        if (self.weights_root or self.trainer_hosts) and not self.has_weight_updates:
            raise ValueError("weights_root and trainer_hosts need a model with weight_updates")
        return self

    @property
    def has_weight_updates(self) -> bool:
        return any(model.weight_updates for model in self.models)

    @property
    def key(self) -> SecretStr | None:
        """The key in force. The settings may come from a process that lacked the variable."""
        return self.api_key or key_from_environment()

    @property
    def has_adapters(self) -> bool:
        return bool(self.lora_root or self.weights_root) or any(
            model.lora_modules for model in self.models
        )


def migrated(args: dict[str, Any]) -> dict[str, Any]:
    """Returns a stored config's `args` in today's format.

    Format 1 had `special_tokens_as_text`. What `true` asked for is what every server does."""
    if args.get("special_tokens_as_text") is False:
        logger.warning(
            "The config's special_tokens_as_text is ignored: a control token in a message is "
            "text, unless the request sets that field to false."
        )
    return {name: value for name, value in args.items() if name != "special_tokens_as_text"}


def is_loopback(host: str) -> bool:
    """Whether only this machine can reach a server that listens on `host`."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return f".{host}".endswith(".localhost")
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def is_this_machine(host: str) -> bool:
    """Whether a connection to `host` stays on the machine that makes it."""
    return is_loopback(host) or host in ("0.0.0.0", "::")
