"""The original against the final model, in a few figures."""

from collections.abc import Iterator
from dataclasses import dataclass

from bitfold.files import Metrics
from bitfold.report.text import plain_table

SUMMARIZED = ("baseline", "ptq", "perplexity", "lm_eval", "answers", "export")


@dataclass(frozen=True)
class Value:
    number: float
    stderr: float | None = None


@dataclass(frozen=True)
class Figure:
    label: str
    original: Value | None
    final: Value
    pattern: str

    def cells(self) -> list[str]:
        return [self.label, self._show(self.original), self._show(self.final)]

    def _show(self, value: Value | None) -> str:
        if value is None:
            return ""
        error = f" ± {self.pattern.format(value.stderr)}" if value.stderr else ""
        return self.pattern.format(value.number) + error


def _value(figures: Metrics, key: str) -> Value | None:
    return Value(figures[key], figures.get(f"{key}_stderr")) if key in figures else None


def _pair(label: str, before: Metrics, after: Metrics, key: str, pattern: str) -> Iterator[Figure]:
    if after.get(key) is not None:
        final = Value(after[key], after.get(f"{key}_stderr"))
        yield Figure(label, _value(before, key), final, pattern)


def summary(metrics: dict[str, Metrics]) -> list[Figure]:
    baseline, final, ptq = metrics["baseline"], metrics["perplexity"], metrics["ptq"]
    sizes = {
        f"Size as {name.replace('_', '-')}, MB": own for name, own in metrics["export"].items()
    }
    figures = [
        Figure(label, Value(ptq["original_bytes"] / 1e6), Value(own["bytes"] / 1e6), "{:.1f}")
        for label, own in (sizes or {"Size, MB": ptq}).items()
    ]
    figures += _pair("Bits per block weight", {}, ptq, "bits_per_weight", "{:.2f}")
    figures += _pair("Perplexity", baseline, final, "perplexity", "{:.2f}")
    figures += _pair("KL from the original", {"kl": 0}, final, "kl", "{:.3f}")
    figures += _pair("Top-1 agreement", {"top1_agreement": 1}, final, "top1_agreement", "{:.1%}")
    for name, own in final.get("extra", {}).items():
        figures += _pair(
            f"Perplexity, {name}", baseline["extra"][name], own, "perplexity", "{:.2f}"
        )
        figures += _pair(f"KL, {name}", {"kl": 0}, own, "kl", "{:.3f}")
    for task, scores in metrics["lm_eval"].items():
        keys = [key for key in scores if key != "protocol" and not key.endswith("_stderr")]
        shares = [key for key in keys if key.startswith(("acc", "exact_match"))]
        for key in shares or keys:
            pattern = "{:.1%}" if shares else "{:.3f}"
            figures += _pair(f"{task} {key}", baseline["lm_eval"][task], scores, key, pattern)
    answers = metrics["answers"]
    figures += _pair("Answer accuracy", baseline.get("answers", {}), answers, "accuracy", "{:.1%}")
    return figures


def summary_table(metrics: dict[str, Metrics]) -> str:
    return plain_table(["", "Original", "Final"], [figure.cells() for figure in summary(metrics)])
