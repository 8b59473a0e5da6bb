"""How one model is loaded and run. Each field is also a flag of `logprobe serve`."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

PartName = Literal[
    "attention",
    "split-keys",
    "split-products",
    "native-layers",
    "amx",
    "joined-projections",
    "compiled-layers",
    "graphs",
    "head",
    "sampler",
    "overlap",
]


class ModelOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    model: str = Field(
        DEFAULT_MODEL,
        min_length=1,
        description="Hugging Face id, local folder, GGUF file, or owner/repo:Q4_K_M",
    )
    revision: str | None = Field(None, description="branch, tag or commit of the model")
    tokenizer: str | None = Field(
        None,
        min_length=1,
        description="Hugging Face id or folder to take the tokenizer and chat template from "
        "(default: the model's own)",
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto", description="precision; auto is float32, which is exact; the others halve the cache"
    )
    device: Literal["auto", "cpu", "cuda"] = Field(
        "auto", description="where it runs; auto prefers a GPU"
    )
    max_model_len: int | None = Field(
        None,
        ge=2,
        description="context window in tokens (default: the model's own, or the longest that fits)",
    )
    chat_template: str | None = Field(None, description="Jinja chat template, or a file with one")
    response_template: str | None = Field(
        None,
        description="split every chat reply into reasoning, content and calls by this template of "
        "transformers: JSON, a file, or auto",
    )
    trust_remote_code: bool = Field(False, description="run code that comes with the model")
    cache_slots: int | None = Field(
        None, ge=2, description="tokens the cache holds (default: sized from free memory)"
    )
    memory_fraction: float | None = Field(
        None,
        gt=0,
        le=1,
        description="share of free memory for the cache (default: 0.85 on CUDA; on CPU 0.25, "
        "but no more than the larger of 2 GiB and four context windows)",
    )
    step_tokens: int | None = Field(
        None, ge=1, description="prompt tokens per engine step (default: 512 on CPU, 8192 on CUDA)"
    )
    max_sequences: int = Field(256, ge=1, description="sequences that a replica generates at once")
    threads: int | None = Field(
        None,
        ge=1,
        description="CPU threads per replica (default: OMP_NUM_THREADS, or the available cores)",
    )
    without: list[PartName] = Field(
        [],
        description="accelerated parts of the engine to switch off; PyTorch then does their work",
    )
    tensor_parallel_size: int = Field(
        1, ge=1, description="GPUs (or CPU processes) that one replica's weights are split over"
    )
    gpu_share: float = Field(
        1, gt=0, le=1, description="share of a GPU's memory that one replica may use"
    )
    max_idle_loras: int = Field(
        4, ge=0, description="adapters that a replica keeps in memory while no request uses them"
    )
    weight_updates: bool = Field(False, description="let requests update its weights and pause it")
    update_dtype: Literal["float32", "bfloat16", "float16"] = Field(
        "float32",
        description="with weight_updates, the type that its matrices are held in; 16 bits take "
        "half the room, and an update that they would round is refused",
    )
    rerank_template: str | None = Field(
        None, description="Jinja template for a query and a document, or a file with one"
    )
    rerank_tokens: list[str] | None = Field(
        None, min_length=2, max_length=2, description="a reranker's two answers (default: no yes)"
    )
