"""Progress bars and notices, on standard error."""

import os
import sys
import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tqdm import tqdm

T = TypeVar("T")

BAR = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed} gone, {remaining} left{postfix}]{run}"


def in_words(seconds: float) -> str:
    if seconds < 90:
        return "a minute"
    return f"{seconds / 60:.0f} minutes" if seconds < 5400 else f"{seconds / 3600:.1f} hours"


@dataclass(frozen=True)
class WholeRun:
    """The seconds that the stages before this one took, and that it and the rest should take."""

    before: float
    stage: float
    after: float
    started: float = field(default_factory=lambda: time.monotonic())

    def status(self, at_least: float = 0.0) -> str:
        """`at_least` is the time that the stage is known to need still."""
        gone = time.monotonic() - self.started
        left = max(self.stage - gone, at_least) + self.after
        share = (self.before + gone) / (self.before + gone + left + 1e-9)
        return f"{min(share, 0.99):.0%} of the run, about {in_words(left)} left"


_whole_run: ContextVar[WholeRun | None] = ContextVar("whole_run", default=None)


@contextmanager
def showing(run: WholeRun | None) -> Iterator[None]:
    """Have every bar say how far the whole run is."""
    token = _whole_run.set(run)
    try:
        yield
    finally:
        _whole_run.reset(token)


class _Bar(tqdm):
    @property
    def format_dict(self) -> Any:
        values, run = super().format_dict, _whole_run.get()
        done, rate = values["n"] - values["initial"], values["rate"]
        rate = rate or (done / values["elapsed"] if values["elapsed"] else 0)
        left = ((values["total"] or 0) - values["n"]) / rate if rate else 0
        return {**values, "run": f" {run.status(left)}" if run else ""}


def progress(
    items: Iterable[T], label: str, unit: str, total: int | None = None, initial: int = 0
) -> "tqdm[T]":
    # A log file keeps every redraw, so it gets few.
    interval = 0.2 if sys.stderr.isatty() else 15.0
    quiet = os.environ.get("LOCAL_RANK", "0") != "0" or "TQDM_DISABLE" in os.environ
    bar = BAR if total or isinstance(items, Sized) else None
    return _Bar(
        items,
        label,
        total,
        unit=unit,
        initial=initial,
        mininterval=interval,
        bar_format=bar,
        disable=quiet,
    )


_said: ContextVar[set[str] | None] = ContextVar("said", default=None)


@contextmanager
def saying_once() -> Iterator[None]:
    """Repeat no message, such as one that holds for each of several sizes."""
    token = _said.set(set())
    try:
        yield
    finally:
        _said.reset(token)


def say(message: str) -> None:
    if (said := _said.get()) is not None:
        if message in said:
            return
        said.add(message)
    tqdm.write(message, file=sys.stderr)


def notice(message: str) -> None:
    say(f"note: {message}")
