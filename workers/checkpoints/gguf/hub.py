"""Finds and downloads the GGUF that `owner/repo:Q4_K_M` names."""

import re
from pathlib import Path

from huggingface_hub import constants, hf_hub_download, model_info, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError

from logprobe_workers.checkpoints.gguf.file import part_names
from logprobe_workers.messages.errors import StartupError

_ENDING = re.compile(r"(-00001-of-\d{5})?\.gguf$", re.IGNORECASE)


def download_gguf(repository: str, tag: str, revision: str | None) -> Path:
    """The local path of the file, or of the first of its split set. No other is downloaded.
    A tokenizer's replica on a node of its own gets it whole too, although it reads only the header.
    """
    try:  # unlike `list_repo_files`, this does not retry for half a minute without a network
        files = model_info(repository, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except Exception as error:
        is_refused = isinstance(error, HfHubHTTPError) and error.response.status_code == 404
        cached = {} if is_refused else _cached_files(repository, revision)
        if not _matches(list(cached), tag):
            raise
        return cached[_choose(list(cached), repository, tag)]
    names = [file.rfilename for file in files.siblings or ()]
    first, *others = part_names(_choose(names, repository, tag))
    path = Path(hf_hub_download(repository, first, revision=revision))
    commit = path.parents[first.count("/")].name  # a branch may move between two downloads
    for name in others:
        if name in names:  # opening the set says which is missing
            hf_hub_download(repository, name, revision=commit)
    return path


def _cached_files(repository: str, revision: str | None) -> dict[str, Path]:
    """The GGUFs of this revision that are in the Hub's cache, by their names in the repository."""
    folder = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}", "snapshots")
    names = {"/".join(path.relative_to(folder).parts[1:]) for path in folder.glob("*/**/*.gguf")}
    found = {name: try_to_load_from_cache(repository, name, revision=revision) for name in names}
    return {name: Path(path) for name, path in found.items() if isinstance(path, str)}


def _choose(names: list[str], repository: str, tag: str) -> str:
    if len(matches := _matches(names, tag)) == 1:
        return matches[0]
    if matches:
        raise StartupError(
            f"{repository!r} has several GGUFs for {tag}; put one of these after the colon: "
            f"{', '.join(matches)}."
        )
    tags = sorted({re.split("[-./]", _ENDING.sub("", name))[-1] for name in _models(names)})
    raise StartupError(f"{repository!r} has no GGUF for {tag}; it has {', '.join(tags) or 'none'}.")


def _matches(names: list[str], tag: str) -> list[str]:
    if tag in names:
        return [tag]
    last_word = re.compile(rf"(^|[-._/]){re.escape(tag)}$", re.IGNORECASE)
    return [name for name in _models(names) if last_word.search(_ENDING.sub("", name))]


def _models(names: list[str]) -> list[str]:
    """The GGUFs, without the later parts of split sets and without vision encoders."""
    firsts = (name for name in names if _ENDING.search(name) and name == part_names(name)[0])
    return sorted(name for name in firsts if "mmproj" not in name.lower())
