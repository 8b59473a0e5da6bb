"""An input file or standard input, as numbered lines of text that can be read more than once."""

import codecs
import hashlib
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, cast

from serve_app.client.score.errors import ScoreError

Line = tuple[int, str]

# Bytes that cannot be decoded become a lone surrogate, so that they spoil only their own row.
_SURROGATE = re.compile("[\ud800-\udfff]")
codecs.register_error(
    "logprobe.mark", lambda error: ("\udcff", cast(UnicodeDecodeError, error).end)
)

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",  # begins like UTF-16's, so it comes first
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_TEXT = {
    (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh91AY"): (
        "is compressed. Unpack it, or pipe it in"
    ),
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "is a workbook or an archive. Save it as CSV",
    (b"PAR1\x15", b"%PDF-", b"{\\rtf"): "is not plain text. Save it as text, JSON Lines or CSV",
}


def is_unicode(text: str) -> bool:
    return not _SURROGATE.search(text)


class Source:
    def __init__(self, name: str, file: BinaryIO, encoding: str | None) -> None:
        self.name = name
        self._descriptor = file.fileno()
        head = file.read(4096)
        for signatures, problem in _NOT_TEXT.items():
            if head.startswith(signatures):
                raise ScoreError(f"{name} {problem}.")
        marked = (known for mark, known in _BYTE_ORDER_MARKS.items() if head.startswith(mark))
        self.encoding = next(marked, None) or encoding or _unmarked_encoding(head)
        try:
            head.decode(self.encoding, "ignore")
        except LookupError as error:
            raise ScoreError(f"--encoding: {encoding!r} is not a known encoding.") from error
        try:
            codecs.getincrementaldecoder(self.encoding)("ignore").decode(head)
        except UnicodeError as error:
            raise ScoreError(
                f"{name} has no byte-order mark, so give --encoding {encoding}-le or {encoding}-be."
            ) from error

    def digest(self) -> str:
        with open(self._descriptor, "rb", closefd=False) as data:
            data.seek(0)
            return hashlib.file_digest(data, "sha256").hexdigest()

    def lines(self) -> Iterator[Line]:
        """Line ends of every system become \\n. Read one pass at a time."""
        with open(
            self._descriptor, encoding=self.encoding, errors="logprobe.mark", closefd=False
        ) as text:
            text.seek(0)
            for number, line in enumerate(text, 1):
                if line != "\x1a":  # DOS's end-of-file mark
                    yield number, line.lstrip("\ufeff")  # joined files have marks further down

    def check(self, text: str) -> str | None:
        """What is wrong with this part of the file, if anything."""
        if not is_unicode(text):
            return f"Not valid {self.encoding}; name the file's encoding, as in --encoding cp1252."
        if "\0" in text:
            return "Holds a NUL byte: the file is damaged, or needs --encoding."
        return None


@contextmanager
def open_source(path: Path | None, encoding: str | None) -> Iterator[Source]:
    with ExitStack() as stack:
        file: BinaryIO = stack.enter_context(path.open("rb")) if path else sys.stdin.buffer
        if not (path and path.is_file()):
            # A pipe is kept on disk, to be counted and compared with an interrupted run's input.
            pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(pipe, file)
            file.seek(0)
        yield Source(str(path or "standard input"), file, encoding)


def _unmarked_encoding(head: bytes) -> str:
    """In UTF-16, ASCII characters leave zeros at every other byte."""
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if odd > 4 * even + len(head) // 8:
        return "utf-16-le"
    return "utf-16-be" if even > 4 * odd + len(head) // 8 else "utf-8"
