"""An input file or standard input, as numbered lines of text that can be read more than once."""

import codecs
import gzip
import json
import re
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from io import BufferedReader, TextIOWrapper
from pathlib import Path
from typing import IO, Any, TextIO, cast

from logprobe.errors import LogprobeError
from logprobe.files.readers.checksums import ChecksummedFile
from logprobe.files.readers.locations import Location

Line = tuple[int, str]

# Bytes that cannot be decoded become a lone surrogate, so that they spoil only their own row.
_SURROGATE = re.compile("[\ud800-\udfff]")
_MARK = "logprobe.mark"
codecs.register_error(_MARK, lambda error: ("\udcff", cast(UnicodeDecodeError, error).end))

_BOM_ENCODINGS = ("utf-8-sig", "utf-16", "utf-32")
_HEAD_CHARS = 1 << 16
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f]")
_COPIED_AT_ONCE = 1 << 20
_GZIP = (b"\x1f\x8b",)
_ZSTD = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # pzstd begins with a frame that is skipped
ARROW_FILE = b"ARROW1\0"
COMPRESSED_SUFFIX = re.compile(r"\.(gz|zstd?)$", re.IGNORECASE)
_BINARY_FORMATS = {
    "parquet": (b"PAR1\x15",),
    "arrow": (ARROW_FILE, b"\xff\xff\xff\xff"),
    "xlsx": (b"PK\x03\x04",),
}
_NOT_TEXT = {
    (*_GZIP, *_ZSTD, b"\xfd7zXZ", b"BZh91AY"): "is compressed. Unpack it, or pipe it in",
    (b"\xd0\xcf\x11\xe0",): "is an old or encrypted workbook. Save it as .xlsx or CSV",
    (b"%PDF-", b"{\\rtf"): "is not plain text. Save it as text, JSON Lines or CSV",
}


def is_unicode(text: str) -> bool:
    return text.isascii() or not _SURROGATE.search(text)


class Source:
    """An input. Every pass reads the same bytes, or raises because the input has changed."""

    def __init__(
        self,
        name: str,
        content: ChecksummedFile,
        encoding: str | None,
        given: ChecksummedFile,
        location: Location | None,
    ) -> None:
        """Checks the kind of file. `content` is the `given` file, or its decompressed copy. A
        pipe has no `location`."""
        self.name, self.location = name, location
        self.suffix = Path(COMPRESSED_SUFFIX.sub("", name.lower())).suffix
        self.digest, self.size = content.digest, content.size
        self._content, self._given = content, given
        with content.open() as data:
            head = data.read(8)
        for signatures, problem in _NOT_TEXT.items():
            if head.startswith(signatures):
                raise LogprobeError(f"{name} {problem}.")
        forms = (
            form for form, signatures in _BINARY_FORMATS.items() if head.startswith(signatures)
        )
        self.binary_format = next(forms, None)
        detected = json.detect_encoding(head)  # without a byte-order mark, it is only a guess
        self.encoding = detected if detected in _BOM_ENCODINGS else encoding or "utf-8"

    def check_unchanged(self) -> None:
        """Raises if the input was saved again with other content. It is cheap enough for every
        batch, and every pass begins and ends with it."""
        self._given.check_unchanged()

    @contextmanager
    def binary(self) -> Iterator[BufferedReader]:
        self.check_unchanged()
        with self._content.open() as data:
            yield data
        self.check_unchanged()

    @contextmanager
    def text(self, newline: str | None = None) -> Iterator[TextIO]:
        """Opens the input as text. `newline` is as for `open`."""
        try:
            with self.binary() as data, TextIOWrapper(data, self.encoding, _MARK, newline) as text:
                yield text
        except LookupError as error:
            raise LogprobeError(f"--encoding {self.encoding!r} is not a known encoding.") from error
        except UnicodeError as error:
            hint = f"give --encoding {self.encoding}-le or {self.encoding}-be"
            raise LogprobeError(f"{self.name} has no byte-order mark, so {hint}.") from error

    def is_text(self) -> bool:
        """Whether it begins as text does. Read in another encoding, UTF-16 has a NUL at every line
        end, and in most alphabets a control character for every letter."""
        with self.text() as text:
            head = text.read(_HEAD_CHARS)
        has_nuls = 2 * head.count("\0") > head.count("\n")
        return not has_nuls and len(_CONTROL.findall(head)) <= 0.4 * len(head)

    def head(self) -> str:
        """Returns the first characters, after any white space."""
        with self.text() as text:
            return text.read(_HEAD_CHARS).lstrip("\ufeff").lstrip()

    def lines(self) -> Iterator[Line]:
        with self.text() as text:
            for number, line in enumerate(text, 1):
                if line != "\x1a":  # DOS's end-of-file mark
                    yield number, line.lstrip("\ufeff")  # joined files have marks further down

    def raw_lines(self) -> Iterator[Line]:
        """Yields the lines with their line ends and byte-order marks unchanged."""
        with self.text(newline="") as text:
            yield from enumerate(text, 1)

    def check(self, text: str) -> str | None:
        """Returns what is wrong with this part of the file, or None."""
        if not is_unicode(text):
            encoding = self.encoding.removesuffix("-sig")
            return f"Not valid {encoding}; name the encoding, as in --encoding cp1252 or utf-16-le."
        if "\0" in text:
            return "Holds a NUL byte: the file is damaged, or needs --encoding."
        return None


@contextmanager
def open_source(given: Location | Path | None, encoding: str | None) -> Iterator[Source]:
    """Opens a file, or standard input for None."""
    location = Location.of(given) if isinstance(given, Path) else given
    name = "standard input" if location is None else location.name
    with ExitStack() as stack:

        def copied(stream: Any) -> ChecksummedFile:
            """Copies a stream to a temporary file, so that it can be read more than once."""
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, copy, _COPIED_AT_ONCE)
            return ChecksummedFile(name, copy)

        if location is None:
            stored = copied(sys.stdin.buffer)
        elif location.remote is not None:
            with location.remote.open_input_stream(location.path, compression=None) as stream:
                stored = copied(stream)
        else:
            path = Path(location.path)
            file = stack.enter_context(path.open("rb"))
            stored = ChecksummedFile(name, file, path) if path.is_file() else copied(file)
        content = stored
        with stored.open() as data:
            if kind := _compression(data.peek()):
                try:
                    content = copied(_decompressed(data, kind))
                except (EOFError, OSError, zlib.error) as error:
                    if getattr(error, "errno", None):  # the disk's fault, not the file's
                        raise
                    raise LogprobeError(f"{name} is a damaged {kind} file: {error}.") from error
        is_stored = location is not None and (location.remote is not None or location.is_file())
        yield Source(name, content, encoding, stored, location if is_stored else None)


def _compression(head: bytes) -> str | None:
    return "gzip" if head.startswith(_GZIP) else "zstd" if head.startswith(_ZSTD) else None


def _decompressed(data: IO[bytes], kind: str) -> Any:
    if kind == "gzip":
        return gzip.GzipFile(fileobj=data, mode="rb")
    import pyarrow as pa  # which is slow to load

    return pa.CompressedInputStream(data, kind)
