"""What a run gave, in a few plain sentences."""

import math
from collections.abc import Iterator

from bitfold.config.jobs import Source
from bitfold.errors import BitfoldError, some
from bitfold.files import Metrics
from bitfold.report.summary import scores

NOISE = 2  # A change of at most this many standard errors counts as noise.
FAR = 3  # standard errors, by which fewer answers must end for the run to fail


def verdict(metrics: dict[str, Metrics], test: list[Source]) -> list[str]:
    return [_size(metrics), *_chat(metrics), *_text(metrics["perplexity"], test), *_tasks(metrics)]


def check_endings(metrics: dict[str, Metrics]) -> None:
    """Raise if far fewer of a chat model's answers end than did before it was rounded."""
    if not (chat := metrics["perplexity"].get("chat")):
        return
    before, after = chat.get("tuned", metrics["baseline"]["chat"])["ended"], chat["ended"]
    pooled = (before + after) / 2
    stderr = math.sqrt(2 * pooled * (1 - pooled) / chat["protocol"]["windows"])
    if before - after > FAR * stderr:
        raise BitfoldError(
            f"only {after:.0%} of the final model's answers end, and {before:.0%} did before it "
            "was rounded. Give it more bits or a larger size. To export it all the same, set "
            "perplexity.chat.must_end to false."
        )


def _chat(metrics: dict[str, Metrics]) -> Iterator[str]:
    if not (chat := metrics["perplexity"].get("chat")):
        return
    yield (
        f"In {chat['protocol']['windows']} held-out answers of the original, it picks the same "
        f"next token {chat['top1_agreement']:.1%} of the time, with a KL of {chat['kl']:.3f}."
    )
    yield (
        f"Of its own answers to those questions {chat['ended']:.0%} end, and of the original's "
        f"{metrics['baseline']['chat']['ended']:.0%}."
    )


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
