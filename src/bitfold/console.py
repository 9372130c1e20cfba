"""Progress bars and notices, on standard error."""

import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def progress(
    items: Iterable[T], label: str, unit: str, total: int | None = None, initial: int = 0
) -> "tqdm[T]":
    # A log file keeps every redraw, so it gets few.
    interval = 0.2 if sys.stderr.isatty() else 15.0
    return tqdm(items, desc=label, unit=unit, total=total, initial=initial, mininterval=interval)


def notice(message: str) -> None:
    tqdm.write(f"note: {message}", file=sys.stderr)
