"""What a run gave, in a few plain sentences."""

import math
from collections.abc import Iterator

from bitfold.config.jobs import Source
from bitfold.errors import some
from bitfold.files import Metrics
from bitfold.report.summary import scores

NOISE = 2  # A change of at most this many standard errors counts as noise.


def verdict(metrics: dict[str, Metrics], test: list[Source]) -> list[str]:
    return [_size(metrics), *_text(metrics["perplexity"], test), *_tasks(metrics)]


def _size(metrics: dict[str, Metrics]) -> str:
    name, final = next(iter(metrics["export"].items()), (None, metrics["ptq"]))
    before = metrics["ptq"]["original_bytes"]
    subject = f"As {name.replace('_', '-')}, the model" if name else "The model"
    return (
        f"{subject} takes {final['bytes'] / 1e6:.1f} MB, which is {final['bytes'] / before:.0%} of "
        f"the original's {before / 1e6:.1f} MB."
    )


def _noise(change: float, stderr: float | None) -> str:
    if stderr is None:
        return "one window is too few to tell from noise"
    return f"that is {'within' if abs(change) <= NOISE * stderr else 'more than'} the noise"


def _perplexity(figures: Metrics) -> str:
    change, stderr = figures["perplexity_change"], figures.get("perplexity_change_stderr")
    error = "" if stderr is None else f" (± {stderr:.1%})"
    direction = "higher" if change >= 0 else "lower"
    return f"{abs(change):.1%} {direction}{error}; {_noise(change, stderr)}"


def _text(final: Metrics, test: list[Source]) -> Iterator[str]:
    where = f"On {final['tokens']:,} tokens of {some(source.name for source in test)}"
    if "tuned" in final:
        yield f"{where}, tuning made the perplexity {_perplexity(final['tuned'])}."
        yield f"Rounding then made it {_perplexity(final['rounding'])}."
        final = final["rounding"]
        other = "the tuned one"
    else:
        yield f"{where}, its perplexity is {_perplexity(final)}."
        other = "the original"
    yield (
        f"The final model picks the same next token as {other} {final['top1_agreement']:.1%} of "
        f"the time, and its KL from it is {final['kl']:.3f}."
    )


def _tasks(metrics: dict[str, Metrics]) -> Iterator[str]:
    for figure in scores(metrics):
        before, after = figure.original, figure.final
        if before is None:
            yield f"{figure.label} is {figure.show(after.number)}."
            continue
        said = (
            f"{figure.label} went from {figure.show(before.number)} to {figure.show(after.number)}"
        )
        if before.stderr is None or after.stderr is None:
            yield f"{said}."
        else:
            stderr = math.hypot(before.stderr, after.stderr)
            yield f"{said}; {_noise(after.number - before.number, stderr)}."
