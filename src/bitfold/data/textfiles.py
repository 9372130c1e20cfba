"""Opening users' text files: compression, encodings and line ends."""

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
MARKS = codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE


def _suffixes(path: Path) -> list[str]:
    return [suffix.strip().lower() for suffix in path.suffixes]


def file_kind(path: Path) -> str:
    """The extension under any compression, in lower case."""
    return next((s for s in reversed(_suffixes(path)) if s not in COMPRESSIONS), "")


class _WholeZstd(io.RawIOBase):
    """zstandard's own reader takes a file that was cut short for a whole one."""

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
        buffer[:count], self._ready = self._ready[:count], self._ready[count:]
        return count

    def close(self) -> None:
        self._file.close()
        super().close()


def open_bytes(path: Path) -> IO[bytes]:
    last = "".join(_suffixes(path)[-1:])
    if last == ".gz":
        return gzip.open(path, "rb")  # type: ignore[return-value]
    return io.BufferedReader(_WholeZstd(path)) if last in COMPRESSIONS else path.open("rb")


def read_lines(path: Path, legacy: str | None = None) -> Iterator[str]:
    """Lines that end in \\n whatever the file used."""
    for number, line in enumerate(read_pieces(path, legacy, MAX_LINE_CHARACTERS + 1), 1):
        if len(line) > MAX_LINE_CHARACTERS:
            raise BitfoldError(
                f"{path}, line {number}: longer than the limit of {MAX_LINE_CHARACTERS} characters"
            )
        yield line


def read_pieces(path: Path, legacy: str | None = None, longest: int = 1 << 16) -> Iterator[str]:
    """Lines, with a longer one in several pieces. `legacy` is for a file that is not Unicode."""
    finished = 0
    try:
        encoding = _encoding(path, legacy)
        # Bad bytes are let through as surrogates, so that their line can be named.
        with io.TextIOWrapper(open_bytes(path), encoding, errors="surrogateescape") as text:
            while piece := text.readline(longest):
                _check_line(piece, f"{path}, line {finished + 1}", encoding)
                finished += piece.endswith("\n")
                yield piece
    except UNREADABLE as error:
        raise BitfoldError(f"{path}, after line {finished}: {first_line(error)}") from None


def _start(path: Path) -> bytes:
    try:
        with open_bytes(path) as raw:
            return raw.read(1 << 20) + raw.readline(1 << 20)
    except UNREADABLE as error:
        raise BitfoldError(f"{path}: {first_line(error)}") from None


def _encoding(path: Path, named: str | None) -> str:
    """`named` is data.encoding. It gives way to a byte order mark, and to valid UTF-8."""
    start = _start(path)
    if named and not start.startswith(MARKS):
        is_wide = "\n".encode(named) != b"\n"
        if b"\0" in start if is_wide else b"\0" not in start and not _is_utf8(start):
            return named
    return json.detect_encoding(start)  # of any UTF-8, UTF-16 or UTF-32


def _is_utf8(start: bytes) -> bool:
    try:
        codecs.getincrementaldecoder("utf-8")().decode(start)
    except UnicodeDecodeError:
        return False
    return True


def excels_encoding(path: Path) -> str | None:
    """Windows-1252, if the file is in that. Read so, any other encoding would be garbled."""
    lines = b"".join(line for line in _start(path).splitlines(True) if not line.isascii())
    # No detector tells UTF-8 with a damaged byte from Windows-1252. Its other accents do.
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
