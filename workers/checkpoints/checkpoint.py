"""Finds a model's files and reads the facts that the tokenizer and the engine must agree on."""

import importlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, snapshot_download
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RevisionNotFoundError

from logprobe_workers.checkpoints.contents import Contents, read_contents
from logprobe_workers.checkpoints.quantization import served_quantization
from logprobe_workers.messages.errors import StartupError
from logprobe_workers.messages.options import ModelOptions

if TYPE_CHECKING:  # the gguf package is slow to import, so only a GGUF imports what needs it
    from logprobe_workers.checkpoints.gguf.model import GgufModel

WINDOW_WITHOUT_POSITION_LIMIT = 2048
_WINDOW_NAMES = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_HUB_GGUF = re.compile(r"(?P<repository>[\w.-]+/[\w.-]+):(?P<tag>[\w./-]+)")
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]


@dataclass(frozen=True)
class Checkpoint:
    path: Path  # a folder, or a GGUF file
    tokenizer_path: Path  # the same, unless the options name another tokenizer
    commit: str | None
    contents: Contents
    config: Any  # a transformers configuration
    window: int
    vocab_size: int
    quantization: str | None = None
    gguf: "GgufModel | None" = None


def fetch(options: ModelOptions, *, weights: bool) -> Path:
    """The model's local folder or GGUF file, downloaded first if need be. A GGUF's header is
    checked here, so that a bad file is refused before anything slow is started."""
    if (path := _find_gguf(options)) is not None:
        _open_gguf(path, options)
        return path
    if not (folder := _local_path(options.model)).is_dir():
        folder = _download(options, _small_files(options) + (["*.safetensors"] if weights else []))
        if weights and not any(folder.glob("*.safetensors")):
            _download(options, ["pytorch_model*.bin"])
    if not (folder / "config.json").is_file():
        raise StartupError(
            f"{options.model!r} has no config.json: it is no transformers model. For a GGUF, name "
            "the file itself, or owner/repo:Q4_K_M."
        )
    return folder


def fetch_tokenizer(options: ModelOptions) -> Path | None:
    """The local folder of `options.tokenizer`, downloaded first if need be."""
    if options.tokenizer is None:
        return None
    if (folder := _local_path(options.tokenizer)).is_dir():
        return folder
    original = options.model_copy(update={"model": options.tokenizer, "revision": None})
    return _download(original, _small_files(options))


def commit_of(path: Path) -> str | None:
    """The commit, if the path is a snapshot in the Hub's cache, or a file in one."""
    for folder in path.parents if path.is_file() else [path]:
        if folder.parent.name == "snapshots" and re.fullmatch("[0-9a-f]{40}", folder.name):
            return folder.name
    return None


def _local_path(name: str) -> Path:
    """No shell expands the `~` of a name that comes from Python or from a config."""
    return Path(os.path.expanduser(name))


def _find_gguf(options: ModelOptions) -> Path | None:
    path = _local_path(options.model)
    has_extension = path.suffix.lower() == ".gguf"
    if path.exists():  # another file, such as one of results, may share a Hub model's name
        return path if path.is_file() and (has_extension or _starts_as_gguf(path)) else None
    if named := _HUB_GGUF.fullmatch(options.model):
        from logprobe_workers.checkpoints.gguf.hub import download_gguf

        with _from_the_hub(options):
            return download_gguf(named["repository"], named["tag"], options.revision)
    if has_extension:
        raise StartupError(f"There is no file {options.model!r}.")
    return None


def _starts_as_gguf(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(4) == b"GGUF"
    return False


def _open_gguf(path: Path, options: ModelOptions) -> "GgufModel":
    from logprobe_workers.checkpoints.gguf.model import open_gguf

    return open_gguf(path, with_tokenizer=options.tokenizer is None)


def _small_files(options: ModelOptions) -> list[str]:
    return _SMALL_FILES + (["*.py"] if options.trust_remote_code else [])


def _download_arguments(options: ModelOptions) -> dict[str, Any]:
    """Arguments that pin a download to the config's commit: a mirror may list one it lacks."""
    try:
        get_hf_file_metadata(hf_hub_url(options.model, "config.json", revision=options.revision))
    except HfHubHTTPError:  # the download says what is wrong, unless the cache serves it
        return {"revision": options.revision}
    except Exception:  # no answer, so it would only retry for half a minute
        return {"revision": options.revision, "local_files_only": True}
    config = hf_hub_download(options.model, "config.json", revision=options.revision)
    return {"revision": Path(config).parent.name}


def _download(options: ModelOptions, patterns: list[str]) -> Path:
    with _from_the_hub(options):
        return Path(
            snapshot_download(
                options.model,
                allow_patterns=patterns,
                # Subfolders and consolidated files repeat the weights in other formats.
                ignore_patterns=["*/*", "consolidated*"],
                **_download_arguments(options),
            )
        )


@contextmanager
def _from_the_hub(options: ModelOptions) -> Iterator[None]:
    """Turns a failed download into one line."""
    try:
        yield
    except StartupError:
        raise
    except GatedRepoError as error:
        raise StartupError(
            f"Model {options.model!r} is gated: accept its terms and set HF_TOKEN."
        ) from error
    except RevisionNotFoundError as error:
        raise StartupError(
            f"Model {options.model!r} has no revision {options.revision!r}."
        ) from error
    except Exception as error:
        raise StartupError(
            f"Model {options.model!r} is not a folder and could not be fetched from the "
            f"Hugging Face Hub ({type(error).__name__}). Check the name and the connection."
        ) from error


def open_checkpoint(options: ModelOptions, *, weights: bool) -> Checkpoint:
    path, tokenizer = fetch(options, weights=weights), fetch_tokenizer(options)
    gguf = _open_gguf(path, options) if path.is_file() else None
    if gguf is None:
        config = _read_config(path, options.model, options)
    elif tokenizer is not None and (tokenizer / "config.json").is_file():
        config = gguf.config(_read_config(tokenizer, options.tokenizer, options).get_text_config())
    else:
        config = gguf.config()
    text_config = config.get_text_config()
    if not hasattr(text_config, "vocab_size"):
        raise StartupError(f"{options.model!r} is not a language model.")
    if (kind := _other_kind(config)) is not None:
        raise StartupError(f"{options.model!r} is {kind}; only causal language models are served.")
    vocab_size = getattr(text_config, "unpadded_vocab_size", None) or text_config.vocab_size
    window = _window(text_config, options)
    quantization = gguf.quantization if gguf else served_quantization(config, path, options.model)
    contents = read_contents(path, tokenizer, weights=weights, code=options.trust_remote_code)
    return Checkpoint(
        *(path, tokenizer or path, commit_of(path), contents, config, window, vocab_size),
        quantization=quantization,
        gguf=gguf,
    )


def _read_config(folder: Path, name: str | None, options: ModelOptions) -> Any:
    from transformers import AutoConfig  # slow to import, and `fetch` alone has no use for it

    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=options.trust_remote_code)
    except Exception as error:
        raise StartupError(f"Cannot read the config of {name!r}: {error}") from error


def has_causal_class(config: Any) -> bool:
    known = config.model_type in _auto_names().MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return known or "AutoModelForCausalLM" in getattr(config, "auto_map", {})


def _auto_names() -> Any:
    # By its full name: as an attribute of its package it would insist on torch.
    return importlib.import_module("transformers.models.auto.modeling_auto")


def _other_kind(config: Any) -> str | None:
    """What the model is, unless it is a causal language model. transformers loads many as one."""
    if config.is_encoder_decoder:
        return "an encoder-decoder model"
    fills_masks = config.model_type in _auto_names().MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if fills_masks and not any(getattr(config, name, False) for name in ("is_decoder", "causal")):
        return "an encoder"
    # With tied embeddings, a classifier would load whole and give plausible numbers.
    for name in config.architectures or ():
        if name.endswith(("Classification", "QuestionAnswering")):
            return f"a {name}"
    # A model that also takes images is served for its text.
    takes_images = config.model_type in _auto_names().MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    if not (has_causal_class(config) or (takes_images and config.get_text_config() is not config)):
        return f"a {config.model_type} model, for which transformers has no causal class"
    return None


def _window(config: Any, options: ModelOptions) -> int:
    limits = (getattr(config, name, None) for name in _WINDOW_NAMES)
    most = next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)
    if options.max_model_len is None:
        return most or WINDOW_WITHOUT_POSITION_LIMIT
    if most is not None and options.max_model_len > most:
        raise StartupError(
            f"max_model_len is {options.max_model_len}, but {options.model!r} has {most} positions."
        )
    return options.max_model_len
