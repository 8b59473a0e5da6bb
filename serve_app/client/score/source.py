"""An input file or standard input, as numbered lines of text that can be read more than once."""

import codecs
import gzip
import hashlib
import json
import re
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from io import BufferedReader
from pathlib import Path
from typing import IO, TextIO, cast

from serve_app.client.errors import LogprobeError

Line = tuple[int, str]

# Bytes that cannot be decoded become a lone surrogate, so that they spoil only their own row.
_SURROGATE = re.compile("[\ud800-\udfff]")
codecs.register_error(
    "logprobe.mark", lambda error: ("\udcff", cast(UnicodeDecodeError, error).end)
)

_MARKED = ("utf-8-sig", "utf-16", "utf-32")  # a byte-order mark outranks --encoding
_GZIP, _PARQUET = b"\x1f\x8b", b"PAR1\x15"
_NOT_TEXT = {
    (_GZIP, b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh91AY"): (
        "is compressed. Unpack it, or pipe it in"
    ),
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "is a workbook or an archive. Save it as CSV",
    (b"ARROW1\0", b"\xff\xff\xff\xff"): "is an Arrow file. Save it as Parquet",
    (b"%PDF-", b"{\\rtf"): "is not plain text. Save it as text, JSON Lines or CSV",
}


def is_unicode(text: str) -> bool:
    return not _SURROGATE.search(text)


class Source:
    """Read one pass at a time."""

    def __init__(self, name: str, file: IO[bytes], encoding: str | None) -> None:
        self.name = name
        self.suffix = Path(name.lower().removesuffix(".gz")).suffix
        self._descriptor = file.fileno()
        head = file.read(8)
        for signatures, problem in _NOT_TEXT.items():
            if head.startswith(signatures):
                raise LogprobeError(f"{name} {problem}.")
        self.is_parquet = head.startswith(_PARQUET)
        detected = json.detect_encoding(head)
        self.encoding = detected if detected in _MARKED else encoding or detected

    @contextmanager
    def binary(self) -> Iterator[BufferedReader]:
        with open(self._descriptor, "rb", closefd=False) as data:
            data.seek(0)
            yield data

    @contextmanager
    def text(self) -> Iterator[TextIO]:
        """Line ends of every system become \\n."""
        try:
            with open(
                self._descriptor, encoding=self.encoding, errors="logprobe.mark", closefd=False
            ) as text:
                text.seek(0)
                yield text
        except LookupError as error:
            raise LogprobeError(
                f"--encoding: {self.encoding!r} is not a known encoding."
            ) from error
        except UnicodeError as error:
            named = f"{self.encoding}-le or {self.encoding}-be"
            raise LogprobeError(
                f"{self.name} has no byte-order mark, so give --encoding {named}."
            ) from error

    def digest(self) -> str:
        with self.binary() as data:
            return hashlib.file_digest(data, "sha256").hexdigest()

    def opening(self) -> str:
        """Its first characters that are not white space."""
        with self.text() as text:
            return text.read(1 << 16).lstrip("\ufeff").lstrip()

    def lines(self) -> Iterator[Line]:
        with self.text() as text:
            for number, line in enumerate(text, 1):
                if line != "\x1a":  # DOS's end-of-file mark
                    yield number, line.lstrip("\ufeff")  # joined files have marks further down

    def check(self, text: str) -> str | None:
        """What is wrong with this part of the file, if anything."""
        if not is_unicode(text):
            encoding = self.encoding.removesuffix("-sig")
            return f"Not valid {encoding}; name the encoding, as in --encoding cp1252 or utf-16-le."
        if "\0" in text:
            return "Holds a NUL byte: the file is damaged, or needs --encoding."
        return None


@contextmanager
def open_source(path: Path | None, encoding: str | None) -> Iterator[Source]:
    name = str(path or "standard input")
    with ExitStack() as stack:

        def kept(stream: IO[bytes] | gzip.GzipFile) -> IO[bytes]:
            """On disk, to be counted and compared with an interrupted run's input."""
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, copy)
            copy.seek(0)
            return copy

        file: IO[bytes] = stack.enter_context(path.open("rb")) if path else sys.stdin.buffer
        file = file if path and path.is_file() else kept(file)
        is_packed = file.read(len(_GZIP)) == _GZIP
        file.seek(0)
        try:
            file = kept(gzip.GzipFile(fileobj=file, mode="rb")) if is_packed else file
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise LogprobeError(f"{name} is a damaged gzip file: {error}.") from error
        yield Source(name, file, encoding)
