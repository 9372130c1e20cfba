"""What a run gave, in a few plain sentences."""

import math
from collections.abc import Iterator

from bitfold.config.params import GENERAL
from bitfold.errors import BitfoldError
from bitfold.files import Metrics
from bitfold.report.summary import has_learnt, scores, summary_table
from bitfold.report.text import printable

NOISE = 2  # A change of at most this many standard errors counts as noise.
FAR = 3  # standard errors, by which fewer answers must end for the run to fail


def verdict(metrics: dict[str, Metrics]) -> list[str]:
    if has_learnt(metrics):
        sentences = [*conclusion(metrics), _size(metrics)]
        return sentences if overlap(metrics) else [*sentences, *_tasks(metrics)]
    return [_size(metrics), *_chat(metrics), *_text(metrics), *_tasks(metrics), *overlap(metrics)]


def conclusion(metrics: dict[str, Metrics]) -> list[str]:
    """Return what was scored, and for a tuned model whether that helped and what it cost."""
    final = metrics["perplexity"]
    if not has_learnt(metrics) or overlap(metrics):
        return [f"The perplexity is on {_scored(metrics)}.", *overlap(metrics)]
    change, stderr = final["perplexity_change"], final.get("perplexity_change_stderr")
    outcome = "Tuning helped" if change < 0 else "The shipped model is worse than the original"
    if stderr is None or abs(change) <= NOISE * stderr:
        outcome = "Tuning made no difference that these rows can show"
    said = [
        f"{outcome}: on {_scored(metrics)}, the shipped model's perplexity is {_change(final)}."
    ]
    if "tuned" in final:
        said.append(
            f"Tuning made it {_change(final['tuned'])}, and rounding then "
            f"{_change(final['rounding'])}."
        )
    if general := final.get("extra", {}).get(GENERAL):
        said.append(f"On general text, it is {_change(general)}.")
    return said


def summary_text(metrics: dict[str, Metrics]) -> str:
    return "\n".join([summary_table(metrics), "", *map(printable, conclusion(metrics))])


def _scored(metrics: dict[str, Metrics]) -> str:
    test, final = metrics["tokenize"]["test"], metrics["perplexity"]
    count, unit = test.get("held_out"), "held-out rows"
    if not count:
        count, unit = final["tokens"], "tokens"
    return f"{count:,} {unit} of {test.get('source', 'data.test')}"


def overlap(metrics: dict[str, Metrics]) -> list[str]:
    if not (share := metrics["tokenize"]["test"].get("overlap")):
        return []
    meaning = "show nothing of what tuning gained" if has_learnt(metrics) else "look too good"
    return [f"{share:.0%} of the test is also in the training data, so its figures {meaning}."]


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


def _change(figures: Metrics) -> str:
    change, stderr = figures["perplexity_change"], figures.get("perplexity_change_stderr")
    error = "" if stderr is None else f" (± {stderr:.1%})"
    return f"{abs(change):.1%} {'higher' if change >= 0 else 'lower'}{error}"


def _text(metrics: dict[str, Metrics]) -> Iterator[str]:
    final = metrics["perplexity"]
    noise = _noise(final["perplexity_change"], final.get("perplexity_change_stderr"))
    yield f"On {_scored(metrics)}, its perplexity is {_change(final)}; {noise}."
    yield (
        f"The final model picks the same next token as the original {final['top1_agreement']:.1%} "
        f"of the time, and its KL from it is {final['kl']:.3f}."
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
