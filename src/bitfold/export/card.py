"""The model card that goes with every export."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from huggingface_hub import ModelCardData

from bitfold.config.jobs import Source
from bitfold.config.params import SIZE_KEYS, Params
from bitfold.config.reading import flatten, override
from bitfold.export.table import exporter
from bitfold.files import Metrics
from bitfold.models.chat import chats
from bitfold.models.hub import licence
from bitfold.report.summary import summary, table
from bitfold.report.text import code_block, markdown, markdown_table
from bitfold.report.verdict import verdict

if TYPE_CHECKING:
    from bitfold.checkpoint.standalone import Standalone

AGAIN = "On another CPU, or with other versions, that command may round some weights the other way."
# The options that give a size of a ladder, by their keys in `quant`.
SIZE_OPTIONS = {"max_mb": "max-mb", "preset": "type", "type": "type", "fit_gb": "fit"}


@dataclass(frozen=True)
class Origin:
    """How a model was made. The Python API knows only its parameters."""

    params: dict[str, Any]
    tuned: bool  # whether it was trained to say something else than the source
    command: str | None = None
    metrics: dict[str, Metrics] | None = None  # by stage
    data: dict[str, list[Source]] = field(default_factory=dict)


def model_card(
    name: str, final: "Standalone", folder: Path, remarks: list[str], origin: Origin
) -> str:
    """Return the card of the export in `folder`."""
    ref, seq2seq = final.ref.public(), final.model.config.is_encoder_decoder
    pinned = (
        f"revision {ref.revision}"
        if ref.revision
        else ref.fingerprint and f"SHA-256 {ref.fingerprint}"
    )
    merged = f", merged into {markdown(ref.base.name)}" if ref.base else ""
    chosen = exporter(name)
    auto = "AutoModelForSeq2SeqLM" if seq2seq else "AutoModelForCausalLM"
    relation = "adapter" if chosen.is_adapter else "finetune" if origin.tuned else "quantized"
    header = ModelCardData(
        base_model=ref.name if ref.revision else None,
        base_model_relation=relation if ref.revision else None,
        **licence(final.ref, final.source),
        library_name=chosen.library,
        pipeline_tag="text-generation",
        tags=["bitfold", name],
    )
    parts = [
        f"---\n{header.to_yaml()}\n---",
        f"# {markdown(ref.name)}, as {name}",
        f"Made by bitfold {version('bitfold')} from {markdown(ref.name)}"
        f"{f' ({pinned})' if pinned else ''}{merged}. The source model's licence applies.",
        *map(markdown, remarks),
        "## Loading",
        chosen.advice,
        code_block(
            chosen.example_for(folder, chats(final.tokenizer)).replace("{auto}", auto),
            chosen.language,
        ),
    ]
    details: list[str] = []
    if origin.metrics:
        columns, *rows = table(summary(origin.metrics))
        records = {
            key: value
            for key, value in flatten(origin.metrics).items()
            if (".protocol." in key or "sample_sha256" in key) and not key.startswith("baseline")
        }
        parts += ["## Measured", markdown(" ".join(verdict(origin.metrics)))]
        parts += [markdown_table(columns, rows), "± is one standard error."]
        details.append(code_block(json.dumps(records, indent=2), "json"))
    if origin.data:
        details.insert(0, data_table(origin.data))
    if origin.command:
        details += [code_block(origin.command, "sh"), AGAIN]
    else:
        details.append(code_block(yaml.safe_dump(origin.params, sort_keys=False), "yaml"))
    return "\n\n".join([*parts, folded("How it was made", *details)]) + "\n"


def folded(title: str, *parts: str) -> str:
    return "\n\n".join([f"<details><summary>{title}</summary>", *parts, "</details>"])


def data_table(data: dict[str, list[Source]]) -> str:
    rows = [[key, source.name, source.fingerprint] for key in data for source in data[key]]
    return markdown_table(["Split", "Source", "Hash or commit"], rows)


def command(
    params: dict[str, Any],
    revision: str | None,
    formats: list[str],
    sizes: Sequence[dict[str, Any]] = (),
    output: str = "out",
) -> str:
    """Return the call of `bitfold quantize` with these parameters, and for a ladder its sizes."""
    usual, given = flatten(Params().model_dump()), flatten(params) | {"model.revision": revision}
    model = given.pop("model.name", usual["model.name"])
    given.pop("train.keep_epochs", None)  # It needs a project, and changes no weight.
    typed = []
    for asked in sizes:
        typed += [f"--{SIZE_OPTIONS[key]} {asked[key]}" for key in asked if key in SIZE_OPTIONS]
        typed += [f"--context {asked['fit_context']}"] if "fit_context" in asked else []
        for key in (*SIZE_KEYS, "fit_context"):
            given.pop(f"quant.{key}", None)
    options = [
        f"bitfold quantize {shlex.quote(str(model))} -o {output}",
        *(f"--format {name}" for name in formats),
        *dict.fromkeys(typed),
        *(
            f"-S {shlex.quote(f'{key}={override(value)}')}"
            for key, value in given.items()
            if value != usual.get(key)
        ),
    ]
    return " \\\n    ".join(options)
