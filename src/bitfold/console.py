"""Progress bars and notices, on standard error."""

import os
import sys
from collections.abc import Iterable, Sized
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")

BAR = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed} gone, {remaining} left{postfix}]"


def progress(
    items: Iterable[T], label: str, unit: str, total: int | None = None, initial: int = 0
) -> "tqdm[T]":
    # A log file keeps every redraw, so it gets few.
    interval = 0.2 if sys.stderr.isatty() else 15.0
    quiet = os.environ.get("LOCAL_RANK", "0") != "0" or "TQDM_DISABLE" in os.environ
    bar = BAR if total or isinstance(items, Sized) else None
    return tqdm(
        items,
        label,
        total,
        unit=unit,
        initial=initial,
        mininterval=interval,
        bar_format=bar,
        disable=quiet,
    )


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def notice(message: str) -> None:
    say(f"note: {message}")
