"""The one card of a folder with several sizes."""

import shlex
from pathlib import Path
from typing import Any, Self

import yaml

from bitfold.config.jobs import ModelRef, Source
from bitfold.config.layout import Layout
from bitfold.config.strict import Strict
from bitfold.export.card import AGAIN, data_table, folded
from bitfold.export.checksums import PROJECTOR
from bitfold.export.gguf.exporter import commands
from bitfold.export.table import exporter
from bitfold.files import Metrics, write_text
from bitfold.report.text import code_block, markdown, markdown_table
from bitfold.report.verdict import overlap

PLOT = "sizes.png"
CLOSE = 0.05  # the KL under which the smallest file is the one to pick
# A column's title and pattern, by the figure's name.
COLUMNS = {
    "chat_kl": ("KL on chat", "{:.3f}"),
    "chat_top1_agreement": ("Same token", "{:.1%}"),
    "chat_ended": ("Answers end", "{:.0%}"),
    "kl": ("KL on text", "{:.3f}"),
    "perplexity": ("Perplexity", "{:.2f}"),
}


class Rung(Strict):
    """One size in a folder."""

    asked: dict[str, Any]  # the keys of `quant` that gave its size
    grid: dict[str, Any]  # the other keys of `quant` in which sizes may differ
    jobs: str  # their hash
    name: str | None  # the label that it would have, if that is free
    bits: float
    label: str | None = None  # None: it is alone in the folder
    files: list[str]
    header: dict[str, Any]  # of its own card
    remarks: list[str]  # and that card's first paragraphs
    besides: int  # the bytes that llama.cpp allocates besides the weights
    context: int  # at so many tokens
    bytes: int
    figures: dict[str, float]
    original: dict[str, float]
    is_tuned: bool
    overlap: list[str]  # a warning, if the test was trained on

    @classmethod
    def measured(cls, metrics: dict[str, Metrics], **fields: Any) -> Self:
        def figures(stage: Metrics) -> dict[str, float]:
            # The KL of a tuned model is that of rounding it.
            parts = {"": stage, "chat_": stage.get("chat", {})}
            found = {
                prefix + key: value
                for prefix, part in parts.items()
                for key, value in (part | part.get("rounding", {})).items()
            }
            return {key: found[key] for key in COLUMNS if key in found}

        return cls(
            bytes=next(iter(metrics["export"].values()))["bytes"],
            figures=figures(metrics["perplexity"]),
            original=figures(metrics["baseline"]) | {"bytes": metrics["ptq"]["original_bytes"]},
            is_tuned="rounding" in metrics["perplexity"],
            overlap=overlap(metrics),
            **fields,
        )

    @property
    def kl(self) -> float:
        return self.figures.get("chat_kl", self.figures["kl"])

    @property
    def place(self) -> str:
        """Its first file at the top of the ladder, or else its folder."""
        return self.files[0].partition("/")[0]


def introduction(card: str) -> list[str]:
    """Return the paragraphs between a card's title and its first section."""
    return card.partition("\n---\n\n# ")[2].partition("\n\n## ")[0].split("\n\n")[1:]


def sizes_table(rungs: list[Rung]) -> list[list[str]]:
    """Return a header, a row for each size, and one for the original."""
    keys = [key for key in COLUMNS if key in rungs[0].figures]
    contexts = {rung.context for rung in rungs}
    memory = [f"GB at {min(contexts):,} tokens" if len(contexts) == 1 else "GB to run"]

    def cells(figures: dict[str, float]) -> list[str]:
        return [COLUMNS[key][1].format(figures[key]) if key in figures else "" for key in keys]

    def needs(rung: Rung) -> list[str]:
        at = f" at {rung.context:,} tokens" if len(contexts) > 1 else ""
        return [f"{(rung.bytes + rung.besides) / 1e9:.2f}{at}"] if rung.besides else []

    has_memory, original = bool(rungs[0].besides), rungs[0].original
    return [
        ["Label", "MB", *memory * has_memory, *(COLUMNS[key][0] for key in keys)],
        *([f"{r.label}", f"{r.bytes / 1e6:.1f}", *needs(r), *cells(r.figures)] for r in rungs),
        ["original", f"{original['bytes'] / 1e6:.1f}", *[""] * has_memory, *cells(original)],
    ]


def _running(format: str, rung: Rung, chats: bool) -> list[str]:
    chosen = exporter(format)
    if format != "gguf":
        example = chosen.example_for(Path(), chats).replace("{auto}", "AutoModelForCausalLM")
        inside = f"Each size is a folder. In {markdown(rung.place)}:"
        return [inside, chosen.advice, code_block(example, chosen.language)]
    projector = next((name for name in rung.files if name.startswith(PROJECTOR)), None)
    modelfile = next((name for name in rung.files if name.endswith("/Modelfile")), "Modelfile")
    label = shlex.quote(f"{rung.label}")
    return [
        chosen.advice,
        code_block(commands(rung.place, projector, modelfile, chats), "sh"),
        "Or straight from the Hub, with this repository's name in place of USER/REPO:",
        code_block(f"llama-cli -hf USER/REPO:{label}\nollama run hf.co/USER/REPO:{label}", "sh"),
    ]


def write_ladder_card(
    folder: Path,
    ref: ModelRef,
    format: str,
    layout: Layout,
    rungs: list[Rung],
    data: dict[str, list[Source]],
    again: str,
) -> None:
    """Write README.md and its plot. `rungs` go from the smallest."""
    from bitfold.report.charts import save_sizes

    first = rungs[0]
    close = [rung for rung in rungs if rung.kl < CLOSE]
    pick = close[0] if close else min(rungs, key=lambda rung: rung.kl)
    why = f"the smallest with a KL under {CLOSE}" if close else "the one with the least KL"
    other = "the tuned model" if first.is_tuned else "the original"
    text = "held-out answers of the original" if "chat_kl" in first.figures else "the test text"
    quality = COLUMNS["chat_kl" if "chat_kl" in first.figures else "kl"][0]
    save_sizes(folder / PLOT, [(rung.bytes, rung.kl, f"{rung.label}") for rung in rungs], quality)

    header, *rows = sizes_table(rungs)
    remarks = [
        remark if all(remark in r.remarks for r in rungs) else f"{rung.label}: {remark}"
        for rung in rungs
        for remark in rung.remarks
    ]
    about_labels = (
        " A label says how large a file is. Inside, each matrix has the type that served best."
        if format == "gguf" and any("type" not in rung.asked for rung in rungs)
        else ""
    )
    parts = [
        f"---\n{yaml.safe_dump(first.header, sort_keys=False, allow_unicode=True)}---",
        f"# {markdown(ref.name)}, as {format}",
        *dict.fromkeys(remarks),
        "## Which one to pick",
        f"Take the largest that fits your memory. If unsure, take **{pick.label}**, {why}.",
        markdown_table(header, rows),
        f"![{quality} against size]({PLOT})",
        f"KL is how far a size's predictions are from those of {other}, and 0 is the same. The "
        f"plot has it on {text}. The figures are of exactly these weights.{about_labels}",
        *first.overlap,
        "## Running it",
        *_running(format, pick, layout.chats),
        folded(
            "How it was made",
            "Each size has its own metrics.json, params.yaml and report.html.",
            data_table(data),
            code_block(again, "sh"),
            AGAIN,
        ),
    ]
    write_text(folder / "README.md", "\n\n".join(parts) + "\n")
