"""Finds the files that the arguments name, and names the output of each."""

import glob
import os
import re
from collections import Counter
from collections.abc import Callable, Set
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from logprobe.errors import LogprobeError
from logprobe.files.readers.formats import BY_SUFFIX
from logprobe.files.readers.locations import Location, is_url
from logprobe.files.readers.source import COMPRESSED_SUFFIX

_WILDCARD = re.compile(r"[*?[]")
# pyarrow, pandas and Spark take such names for no data, and Excel's lock files begin with ~$.
_HIDDEN = re.compile(r"(^|/)([._]|~\$)")
_SAVED_BY_DATASETS = re.compile(
    r"(^|/)(dataset_(info|infos|dict)\.json|state\.json|cache-\w+\.arrow)$"
)
_NOTICE = re.compile(r"(^|/)(readme|licen[cs]e|copying|notice)\.txt$", re.IGNORECASE)
_NAMED = 3


def find_inputs(
    arguments: list[str], output: Location, note: Callable[[str], None]
) -> list[Location]:
    """Returns the files, each once. Those in the `output` are results, and are left out."""
    found: dict[tuple[str, str], Location] = {}
    for argument in arguments:
        files = _files(argument, note)
        if not (kept := [file for file in files if not _lies_in(file, output)]):
            problem = "lies in the output" if files else "names no file that can be scored"
            raise LogprobeError(f"{Location.of(argument).name!r} {problem}.")
        found |= {(file.path, file.system.type_name): file for file in kept}
    return [found[place] for place in sorted(found)]


def output_names(inputs: list[Location], suffix: str, earlier: Set[str]) -> list[str]:
    """Returns each input's path below the folder that they share, with the output's suffix. They
    keep the `earlier` names of an interrupted run, though an input has been left out since."""
    shared = PurePosixPath(os.path.commonpath([_rooted(file.parent) for file in inputs]))
    for folder in (*reversed(shared.parents), shared) if earlier else ():
        paths = (_path_below(folder, file) for file in inputs)
        possible = ((f"{path}.{suffix}", f"{_without_suffixes(path)}.{suffix}") for path in paths)
        kept = [whole if whole in earlier else short for whole, short in possible]
        if len(earlier & set(kept)) == len(inputs):
            return kept
    return _new_names([_path_below(shared, file) for file in inputs], suffix)


def _rooted(file: Location) -> str:
    return "/" + file.path.lstrip("/")


def _path_below(folder: PurePosixPath, file: Location) -> str:
    """Returns the relative path, without the marks for which a table's readers skip a name."""
    parts = os.path.relpath(_rooted(file), folder).split("/")
    return "/".join(part.lstrip("._") or "unnamed" for part in parts)


def _new_names(paths: list[str], suffix: str) -> list[str]:
    """An input keeps its own suffix where the output's name would be taken without it."""
    short = [f"{_without_suffixes(path)}.{suffix}" for path in paths]
    counts = Counter(short)
    counts.update({str(folder) for path in paths for folder in PurePosixPath(path).parents})
    names = [
        name if counts[name] == 1 else f"{path}.{suffix}"
        for name, path in zip(short, paths, strict=True)
    ]
    [(name, count)] = Counter(names).most_common(1)
    if count > 1:
        raise LogprobeError(f"{count} inputs would be written to {name}; rename one.")
    return names


def _files(argument: str, note: Callable[[str], None]) -> list[Location]:
    location = Location.of(argument)
    if location.is_folder():
        return _in_folder(location, note)
    if location.is_file() or not _WILDCARD.search(location.path if is_url(argument) else argument):
        return [location] if location.is_file() else []
    if is_url(argument):
        return _matches(location)
    matches = map(Location.of, glob.glob(argument, recursive=True))
    folders: dict[bool, list[Location]] = {False: [], True: []}
    for match in matches:
        folders[match.is_folder()].append(match)
    return folders[False] + [file for match in folders[True] for file in _in_folder(match, note)]


def _in_folder(folder: Location, note: Callable[[str], None]) -> list[Location]:
    names = [name for name in folder.files() if not _HIDDEN.search(name)]
    if any(name.endswith(".arrow") for name in names):
        names = [name for name in names if not _SAVED_BY_DATASETS.search(name)]
    if others := [name for name in names if not _is_data(name)]:
        more = f" and {len(others) - _NAMED} more" if len(others) > _NAMED else ""
        listed = ", ".join(others[:_NAMED]) + more
        note(f"Leaving out {listed} in {folder.name}, by name; a glob takes any file.")
    return [folder / name for name in names if _is_data(name)]


def _is_data(name: str) -> bool:
    return _without_suffixes(name) != name and not _NOTICE.search(name)


def _matches(pattern: Location) -> list[Location]:
    """Returns the files that match a URL with wildcards, as `glob` does on this machine."""
    parts = pattern.path.split("/")
    first = next(index for index, part in enumerate(parts) if _WILDCARD.search(part))
    base, wanted = pattern, parts[first:]
    for _ in wanted:
        base = base.parent
    base = replace(base, path="/".join(parts[:first]) or "/")
    names = base.files(recursive=wanted == ["**"] or len(wanted) > 1)
    return [base / name for name in names if _is_match(name.split("/"), wanted)]


def _is_match(parts: list[str], wanted: list[str]) -> bool:
    if not (parts and wanted):
        return not parts and wanted in ([], ["**"])
    is_hidden = parts[0].startswith(".") and not wanted[0].startswith(".")
    if wanted[0] == "**":
        return _is_match(parts, wanted[1:]) or (not is_hidden and _is_match(parts[1:], wanted))
    return not is_hidden and fnmatchcase(parts[0], wanted[0]) and _is_match(parts[1:], wanted[1:])


def _without_suffixes(path: str) -> str:
    plain = COMPRESSED_SUFFIX.sub("", path)
    suffix = PurePosixPath(plain).suffix
    return plain.removesuffix(suffix) if suffix.lower() in BY_SUFFIX else plain


def _lies_in(file: Location, output: Location) -> bool:
    if file.remote is None and output.remote is None:
        # An output would replace a link too, as which the Hub's cache holds each file.
        link = os.path.join(os.path.realpath(file.parent.path), file.base_name)
        paths, folder = [link, os.path.realpath(link)], os.path.realpath(output.path)
    elif file.system.type_name == output.system.type_name:
        paths, folder = [file.path], output.path
    else:
        return False
    return any(PurePosixPath(path).is_relative_to(folder) for path in paths)
