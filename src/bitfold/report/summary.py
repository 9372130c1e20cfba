"""The original against the final model, in a few figures."""

from collections.abc import Iterator
from dataclasses import dataclass

from bitfold.config.params import GENERAL
from bitfold.files import Metrics
from bitfold.report.text import plain_table

SUMMARIZED = ("tokenize", "baseline", "train", "ptq", "perplexity", "lm_eval", "answers", "export")
COLUMNS = "Original", "Tuned, in float", "Final"
CHAT_LABELS = {
    "code": "KL on code",
    "languages": "KL on other languages",
    "long": "KL in a long context",
}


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
    tuned: Value | None = None

    @property
    def values(self) -> dict[str, Value | None]:
        return dict(zip(COLUMNS, (self.original, self.tuned, self.final), strict=True))

    def show(self, number: float) -> str:
        return self.pattern.format(number)

    def cell(self, value: Value | None) -> str:
        if value is None:
            return ""
        return self.show(value.number) + (f" ± {self.show(value.stderr)}" if value.stderr else "")


def _value(figures: Metrics, key: str) -> Value | None:
    return Value(figures[key], figures.get(f"{key}_stderr")) if key in figures else None


def _pair(label: str, before: Metrics, after: Metrics, key: str, pattern: str) -> Iterator[Figure]:
    if after.get(key) is not None:
        final = Value(after[key], after.get(f"{key}_stderr"))
        tuned = _value(after.get("tuned", {}), key)
        yield Figure(label, _value(before, key), final, pattern, tuned)


def summary(metrics: dict[str, Metrics]) -> list[Figure]:
    ptq = metrics["ptq"]
    sizes = {
        f"Size as {name.replace('_', '-')}, MB": export["bytes"]
        for name, export in metrics["export"].items()
    }
    return [
        *(
            Figure(label, Value(ptq["original_bytes"] / 1e6), Value(size / 1e6), "{:.1f}")
            for label, size in (sizes or {"Size, MB": ptq["bytes"]}).items()
        ),
        *_pair("Bits per block weight", {}, ptq, "bits_per_weight", "{:.2f}"),
        *(_of_tuning(metrics) if has_learnt(metrics) else _of_rounding(metrics)),
    ]


def has_learnt(metrics: dict[str, Metrics]) -> bool:
    """Return whether the run was to learn from its data, and not to stay like the original."""
    return bool(metrics["train"].get("objective") == "ce")


def _of_rounding(metrics: dict[str, Metrics]) -> Iterator[Figure]:
    yield from on_text(metrics["baseline"], metrics["perplexity"])
    yield from scores(metrics)


def _of_tuning(metrics: dict[str, Metrics]) -> Iterator[Figure]:
    """What it learnt comes first, then what rounding cost, and then what it forgot."""
    baseline, final = metrics["baseline"], metrics["perplexity"]
    yield from _pair("Perplexity", baseline, final, "perplexity", "{:.2f}")
    yield from scores(metrics)
    if "rounding" in final:
        rounding = final["rounding"] | {"tuned": {"kl": 0}}
        yield from _pair("KL from the tuned model", {}, rounding, "kl", "{:.3f}")
    for name, after in final.get("extra", {}).items():
        label = "Perplexity on general text" if name == GENERAL else f"Perplexity, {name}"
        yield from _pair(label, baseline["extra"][name], after, "perplexity", "{:.2f}")
    if chat := final.get("chat"):
        yield from _pair("KL on the original's answers", {"kl": 0}, chat, "kl", "{:.3f}")
        yield from _pair("Answers that end", baseline["chat"], chat, "ended", "{:.0%}")


def on_text(baseline: Metrics, final: Metrics) -> Iterator[Figure]:
    """Yield the figures that are measured on text. A chat model's answers come first."""
    if chat := final.get("chat"):
        yield from _pair("KL on chat answers", {"kl": 0}, chat, "kl", "{:.3f}")
        agreement = "top1_agreement"
        yield from _pair("Top-1 agreement on them", {agreement: 1}, chat, agreement, "{:.1%}")
        yield from _pair("Answers that end", baseline["chat"], chat, "ended", "{:.0%}")
        for name, label in CHAT_LABELS.items():
            yield from _pair(label, {"kl": 0}, chat.get(name, {}), "kl", "{:.3f}")
    yield from _pair("Perplexity", baseline, final, "perplexity", "{:.2f}")
    yield from _pair("KL from the original", {"kl": 0}, final, "kl", "{:.3f}")
    if "rounding" in final:
        rounding = final["rounding"] | {"tuned": {"kl": 0}}
        yield from _pair("KL from the tuned model", {}, rounding, "kl", "{:.3f}")
    yield from _pair("Top-1 agreement", {"top1_agreement": 1}, final, "top1_agreement", "{:.1%}")
    for name, after in final.get("extra", {}).items():
        before = baseline["extra"][name]
        yield from _pair(f"Perplexity, {name}", before, after, "perplexity", "{:.2f}")
        yield from _pair(f"KL, {name}", {"kl": 0}, after, "kl", "{:.3f}")


def scores(metrics: dict[str, Metrics]) -> Iterator[Figure]:
    """Yield the figures of lm-eval tasks and of graded answers."""
    baseline = metrics["baseline"]
    for task, after in metrics["lm_eval"].items():
        keys = [k for k in after if isinstance(after[k], int | float) and not k.endswith("_stderr")]
        shares = [key for key in keys if key.startswith(("acc", "exact_match"))]
        for key in shares or keys:
            pattern = "{:.1%}" if shares else "{:.3f}"
            yield from _pair(f"{task} {key}", baseline["lm_eval"][task], after, key, pattern)
    answers = metrics.get("answers", {})
    yield from _pair("Answer accuracy", baseline.get("answers", {}), answers, "accuracy", "{:.1%}")


def table(figures: list[Figure]) -> list[list[str]]:
    """Return a header and a row for each figure. Only tuning in float adds the middle column."""
    columns = [name for name in COLUMNS if any(figure.values[name] for figure in figures)]
    rows = (
        [figure.label, *(figure.cell(figure.values[name]) for name in columns)]
        for figure in figures
    )
    return [["", *columns], *rows]


def data_table(tokenize: Metrics) -> list[list[str]]:
    """Return a header and a row for each split, which says what became of the split's rows."""
    counts = {"Read": "rows_read", "Cut": "rows_truncated", "Skipped": "rows_dropped"}
    counts |= {"Repeated": "rows_repeated", "Tokens": "tokens", "Also in train": "also_in_train"}
    rows = [
        [
            *(split, metrics["format"]),
            *(f"{metrics[key]:,}" if key in metrics else "" for key in counts.values()),
            ", ".join(metrics.get("unused", ())),
        ]
        for split, metrics in tokenize.items()
        if "format" in metrics
    ]
    return [["Split", "Format", *counts, "Not used"], *rows]


def summary_table(metrics: dict[str, Metrics]) -> str:
    header, *rows = table(summary(metrics))
    return plain_table(header, rows)
