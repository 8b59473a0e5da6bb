"""`OUTPUT.unfinished`: what an interrupted run was, so that only the same run resumes it."""

import re
from dataclasses import asdict, dataclass
from pathlib import Path

import orjson

from logprobe.aliases import Json
from logprobe.errors import LogprobeError

START_AGAIN = "Add --overwrite to start again, or name another --output."
MODEL = "the model"

_VERSION = 2
_MODEL_IN_VERSION_1 = "the model or the server's version"


@dataclass(frozen=True)
class Kept:
    """What a run settles when it begins, and keeps although a new run would settle it otherwise."""

    time: str  # which a chat template reads as the present; ISO 8601
    start_id: int | None  # of the start token, where no flag names it


@dataclass(frozen=True)
class Marker:
    run: Json  # all else that decides the results, by flag; one that is not set is null or absent
    kept: Kept | None  # version 1 has none, and no identity of the model either

    @staticmethod
    def beside(output: Path) -> Path:
        return output.with_name(f"{output.name}.unfinished")

    @classmethod
    def read(cls, output: Path) -> "Marker | None":
        """None if the output is from no interrupted run."""
        try:
            stored = orjson.loads(cls.beside(output).read_bytes())
            if (version := stored.get("version", 1)) == 1:
                del stored[_MODEL_IN_VERSION_1]
                return cls(stored, None)
            if version == _VERSION:
                return cls(stored["run"], Kept(**stored["kept"]))
        except (FileNotFoundError, ValueError, AttributeError, KeyError, TypeError):
            return None
        raise LogprobeError(f"{output} is from a run of a later logprobe. {START_AGAIN}")

    def write(self, output: Path) -> None:
        """By renaming, so that an interruption never leaves stored rows without a marker."""
        path = self.beside(output)
        written = path.with_name(f"{path.name}-new")
        written.write_bytes(orjson.dumps({"version": _VERSION} | asdict(self)))
        written.replace(path)

    def check_resumes(self, earlier: "Marker", output: Path) -> None:
        """Raises unless the `earlier` marker is of this run."""
        own, other = self.run, earlier.run
        if earlier.kept is None:
            own, other = _as_in_version_1(own), _as_in_version_1(other)
        if differences := [name for name in own | other if own.get(name) != other.get(name)]:
            raise LogprobeError(
                f"{output} is from an interrupted run that differs in: {', '.join(differences)}. "
                + START_AGAIN
            )


def _as_in_version_1(run: Json) -> Json:
    """What version 1 tells of a run. It may have utf-8 and utf-16-le for utf-8-sig and utf-16,
    and without --label-type it took a doubtful label for an index."""
    encoding = re.sub(r"-(sig|le|be)$", "", str(run.get("--encoding")))
    labels = run.get("--label-type") or "index"
    return run | {MODEL: None, "--encoding": encoding, "--label-type": labels}
