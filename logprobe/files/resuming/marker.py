"""`OUTPUT.unfinished`, which describes an interrupted run so that only the same run resumes it."""

import re
from dataclasses import dataclass
from pathlib import Path

import orjson

from logprobe.aliases import Json
from logprobe.errors import LogprobeError

START_AGAIN = "Add --overwrite to start again, or name another --output."
MODEL = "the model"

_VERSION = 2
_MOST_NAMED = 16
_MODEL_IN_VERSION_1 = "the model or the server's version"


@dataclass(frozen=True)
class Pinned:
    """The values that a run fixes when it begins, and keeps when it resumes."""

    time: str  # the current time for the chat template, in ISO 8601
    start_id: int | None  # of the start token, where no flag names it


@dataclass(frozen=True)
class Marker:
    run: Json  # all else that affects the results, by flag; an unset one is null or absent
    pinned: Pinned | None  # version 1 has none, and no identity of the model either

    @staticmethod
    def beside(output: Path) -> Path:
        return output.with_name(f"{output.name}.unfinished")

    @classmethod
    def read(cls, output: Path) -> "Marker | None":
        """Returns the marker beside `output`, or None if that is not from an interrupted run."""
        try:
            return cls.parse(cls.beside(output).read_bytes(), output)
        except FileNotFoundError:
            return None

    @classmethod
    def parse(cls, data: bytes, output: Path | str) -> "Marker | None":
        try:
            stored = orjson.loads(data)
            if (version := stored.get("version", 1)) == 1:
                del stored[_MODEL_IN_VERSION_1]
                return cls(stored, None)
            if version == _VERSION:
                return cls(stored["run"], Pinned(**stored["kept"]))
        except (ValueError, AttributeError, KeyError, TypeError):
            return None
        raise LogprobeError(f"{output} is from a run of a later logprobe. {START_AGAIN}")

    def dump(self) -> bytes:
        return orjson.dumps({"version": _VERSION, "run": self.run, "kept": self.pinned})

    def write(self, output: Path) -> None:
        """Writes the marker atomically, so that stored rows are never left without one."""
        path = self.beside(output)
        new = path.with_name(f"{path.name}-new")
        new.write_bytes(self.dump())
        new.replace(path)

    def check_resumes(self, resumed: "Marker", output: Path | str) -> None:
        """Raises unless the `resumed` marker is of this run."""
        now, then = self.run, resumed.run
        if resumed.pinned is None:
            now, then = _as_in_version_1(now), _as_in_version_1(then)
        if differences := [name for name in now | then if now.get(name) != then.get(name)]:
            named = ", ".join(differences[:_MOST_NAMED]) + "..." * (len(differences) > _MOST_NAMED)
            raise LogprobeError(
                f"{output} is from an interrupted run that differs in: {named}. {START_AGAIN}"
            )


def _as_in_version_1(run: Json) -> Json:
    """Returns what version 1 records of a run. It may have utf-8 and utf-16-le for utf-8-sig and
    utf-16, and without --label-type it took an ambiguous label for an index."""
    encoding = re.sub(r"-(sig|le|be)$", "", str(run.get("--encoding")))
    labels = run.get("--label-type") or "index"
    return run | {MODEL: None, "--encoding": encoding, "--label-type": labels}
