"""The model card that goes with every export."""

import json
import shlex
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCardData

from bitfold.checkpoint.standalone import Standalone
from bitfold.config.jobs import Source
from bitfold.config.params import Params
from bitfold.config.reading import flatten, override
from bitfold.export.table import exporter
from bitfold.files import Metrics
from bitfold.models.hub import licence
from bitfold.report.summary import summary, table
from bitfold.report.text import code_block, markdown, markdown_table
from bitfold.report.verdict import verdict


@dataclass(frozen=True)
class Origin:
    """How a model was made. The Python API knows only its parameters."""

    params: dict[str, Any]
    tuned: bool  # whether it was trained to say something else than the source
    command: str | None = None
    metrics: dict[str, Metrics] | None = None  # by stage
    data: dict[str, list[Source]] = field(default_factory=dict)


def model_card(
    name: str, final: Standalone, folder: Path, remarks: list[str], origin: Origin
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
        code_block(chosen.example_for(folder).replace("{auto}", auto), chosen.language),
    ]
    if origin.metrics:
        columns, *rows = table(summary(origin.metrics))
        records = {
            key: value
            for key, value in flatten(origin.metrics).items()
            if (".protocol." in key or "sample_sha256" in key) and not key.startswith("baseline")
        }
        parts += ["## Measured", markdown(" ".join(verdict(origin.metrics, origin.data["test"])))]
        parts += [markdown_table(columns, rows), "± is one standard error."]
        parts += ["## Protocols and samples", code_block(json.dumps(records, indent=2), "json")]
    if origin.data:
        rows = [[key, s.name, s.fingerprint] for key, found in origin.data.items() for s in found]
        parts += ["## Data", markdown_table(["Split", "Source", "Hash or commit"], rows)]
    if origin.command:
        note = "On another CPU, or with other versions, some weights may round the other way."
        parts += ["## Making it again", code_block(origin.command, "sh"), note]
    parts += ["## Parameters", code_block(yaml.safe_dump(origin.params, sort_keys=False), "yaml")]
    return "\n\n".join(parts) + "\n"


def command(params: dict[str, Any], revision: str | None, formats: list[str]) -> str:
    """Return the call of `bitfold quantize` with these parameters."""
    usual, given = flatten(Params().model_dump()), flatten(params) | {"model.revision": revision}
    model = given.pop("model.name", usual["model.name"])
    given.pop("train.keep_epochs", None)  # It needs a project, and changes no weight.
    options = [
        f"bitfold quantize {shlex.quote(str(model))} -o out",
        *(f"--format {name}" for name in formats),
        *(
            f"-S {shlex.quote(f'{key}={override(value)}')}"
            for key, value in given.items()
            if value != usual.get(key)
        ),
    ]
    return " \\\n    ".join(options)
