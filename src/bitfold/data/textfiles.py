"""Open users' text files, whatever their compression, encoding and line ends."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import chardet
import zstandard

from bitfold.console import notice
from bitfold.errors import BitfoldError, first_line

COMPRESSIONS = (".gz", ".zst", ".zstd")
MAX_LINE_CHARACTERS = 64 << 20
UNREADABLE = OSError, EOFError, UnicodeError, zlib.error, zstandard.ZstdError
EXCELS_ENCODING = "windows-1252"  # of a plain CSV that is saved in a Western language
BYTE_ORDER_MARKS = codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE


def _suffixes(path: Path) -> list[str]:
    return [suffix.strip().lower() for suffix in path.suffixes]


def file_kind(path: Path) -> str:
    """Return the file's extension in lower case, ignoring that of any compression."""
    return next((s for s in reversed(_suffixes(path)) if s not in COMPRESSIONS), "")


class _WholeZstd(io.RawIOBase):
    """A zstd reader that raises if the file was cut short, which zstandard's reader does not."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb")
        self._frame = zstandard.ZstdDecompressor().decompressobj()
        self._ready = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready:
            packed = self._frame.unused_data if self._frame.eof else b""
            packed = packed or self._file.read(1 << 14)
            if not packed:
                if not self._frame.eof:
                    raise EOFError("the compressed data ends early")
                return 0
            if self._frame.eof:
                self._frame = zstandard.ZstdDecompressor().decompressobj()
            self._ready = memoryview(self._frame.decompress(packed))
        count = min(len(buffer), len(self._ready))
        buffer[:count] = self._ready[:count]
        self._ready = self._ready[count:]
        return count

    def close(self) -> None:
        self._file.close()
        super().close()


def open_bytes(path: Path) -> IO[bytes]:
    suffix = "".join(_suffixes(path)[-1:])
    if suffix == ".gz":
        return gzip.open(path, "rb")  # type: ignore[return-value]
    return io.BufferedReader(_WholeZstd(path)) if suffix in COMPRESSIONS else path.open("rb")


def read_lines(path: Path, legacy: str | None = None) -> Iterator[str]:
    """Yield the file's lines, ending in \\n whatever line ends the file uses."""
    for number, line in enumerate(read_pieces(path, legacy, MAX_LINE_CHARACTERS + 1), 1):
        if len(line) > MAX_LINE_CHARACTERS:
            raise BitfoldError(
                f"{path}, line {number}: longer than the limit of {MAX_LINE_CHARACTERS} characters"
            )
        yield line


def read_pieces(path: Path, legacy: str | None = None, longest: int = 1 << 16) -> Iterator[str]:
    """Yield the file's lines, in several pieces where one has more than `longest` characters.

    `legacy` is the encoding to use if the file is not Unicode.
    """
    lines_read = 0
    try:
        encoding = _encoding(path, legacy)
        # Bad bytes are let through as surrogates, so that their line can be named.
        with io.TextIOWrapper(open_bytes(path), encoding, errors="surrogateescape") as text:
            while piece := text.readline(longest):
                _check_line(piece, f"{path}, line {lines_read + 1}", encoding)
                if piece.endswith("\n"):
                    lines_read += 1
                yield piece
    except UNREADABLE as error:
        raise BitfoldError(f"{path}, after line {lines_read}: {first_line(error)}") from None


def _start(path: Path) -> bytes:
    try:
        with open_bytes(path) as raw:
            return raw.read(1 << 20) + raw.readline(1 << 20)
    except UNREADABLE as error:
        raise BitfoldError(f"{path}: {first_line(error)}") from None


def _encoding(path: Path, named: str | None) -> str:
    """Return the encoding to read the file in.

    `named` is data.encoding. It gives way to a byte order mark, and to valid UTF-8.
    """
    start = _start(path)
    if named and not start.startswith(BYTE_ORDER_MARKS):
        if "\n".encode(named) != b"\n":  # UTF-16 or UTF-32, whose text has NUL bytes
            fits = b"\0" in start
        else:
            fits = b"\0" not in start and not _is_utf8(start)
        if fits:
            return named
    return json.detect_encoding(start)  # of any UTF-8, UTF-16 or UTF-32


def _is_utf8(start: bytes) -> bool:
    try:
        codecs.getincrementaldecoder("utf-8")().decode(start)
    except UnicodeDecodeError:
        return False
    return True


def excels_encoding(path: Path) -> str | None:
    """Return Windows-1252 if the file is in that encoding, and otherwise None.

    The file is checked first, since text in any other encoding would be garbled.
    """
    lines = b"".join(line for line in _start(path).splitlines(True) if not line.isascii())
    # No detector tells damaged UTF-8 from Windows-1252, but any valid UTF-8 accent gives it away.
    if not lines or b"\0" in lines or not lines.decode("utf-8", "ignore").isascii():
        return None
    guess = chardet.detect(lines[: 1 << 14])["encoding"]
    if not guess or lines.decode(guess, "replace") != lines.decode(EXCELS_ENCODING, "replace"):
        return None
    notice(
        f"{path} is not UTF-8, and is read as Windows-1252. If that is wrong, set data.encoding."
    )
    return EXCELS_ENCODING


def _check_line(line: str, where: str, encoding: str) -> None:
    if "\0" in line:
        raise BitfoldError(
            f"{where}: holds a NUL byte, so this is not a text file, or is UTF-16 that needs "
            "data.encoding"
        )
    if not is_valid_unicode(line):
        raise BitfoldError(
            f"{where}: not valid {encoding.upper().removesuffix('-SIG')}. Save the file as UTF-8, "
            "or set data.encoding."
        )


def is_valid_unicode(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode("utf-8"))
    except UnicodeEncodeError:
        return False
