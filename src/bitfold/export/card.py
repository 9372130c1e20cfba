"""The model card that goes with every export."""

import json
import shlex
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

import yaml
from huggingface_hub import ModelCardData

from bitfold.checkpoint.standalone import Standalone
from bitfold.config.jobs import Source
from bitfold.config.params import ExportFormat, Params
from bitfold.config.reading import flatten, override
from bitfold.files import Metrics
from bitfold.models.hub import licence_of
from bitfold.report.summary import summary, table
from bitfold.report.text import code_block, markdown, markdown_table
from bitfold.report.verdict import verdict

_TRANSFORMERS = """from transformers import {auto}, AutoTokenizer

model = {auto}.from_pretrained(FOLDER)
tokenizer = AutoTokenizer.from_pretrained(FOLDER)"""
_EXACT = "In the type that config.json names, no weight is rounded again."
# Each format's library on the Hub, a sentence, and code.
LOADING: dict[ExportFormat, tuple[str, str, str]] = {
    "compressed-tensors": (
        "transformers",
        'Install transformers and compressed-tensors. With `dtype="float32"` the weights are '
        "exactly those that were measured; in 16 bits, each code times its scale is rounded.",
        _TRANSFORMERS,
    ),
    "dense": ("transformers", _EXACT, _TRANSFORMERS),
    "gguf": (
        "gguf",
        "With llama.cpp, or with Ollama:",
        'llama-completion -m model.gguf -p "Once upon a time"\nollama create my-model -f Modelfile',
    ),
    "peft": (
        "peft",
        "With peft. An adapter from qlora belongs on the base in NF4 with double quantization.",
        "from peft import PeftModel\n\nmodel = PeftModel.from_pretrained(base_model, FOLDER)",
    ),
    "bitfold": ("bitfold", "With bitfold:", "import bitfold\n\nmodel = bitfold.load(FOLDER).model"),
}


@dataclass(frozen=True)
class Origin:
    """How a model was made. The Python API knows only its parameters."""

    params: dict[str, Any]
    tuned: bool  # whether it was trained to say something else than the source
    command: str | None = None
    metrics: dict[str, Metrics] | None = None  # by stage
    data: dict[str, list[Source]] = field(default_factory=dict)


def model_card(name: ExportFormat, final: Standalone, remarks: list[str], origin: Origin) -> str:
    ref, seq2seq = final.ref.public(), final.model.config.is_encoder_decoder
    pinned = (
        f"revision {ref.revision}"
        if ref.revision
        else ref.fingerprint and f"SHA-256 {ref.fingerprint}"
    )
    library, advice, code = LOADING[name]
    auto = "AutoModelForSeq2SeqLM" if seq2seq else "AutoModelForCausalLM"
    relation = "adapter" if name == "peft" else "finetune" if origin.tuned else "quantized"
    header = ModelCardData(
        base_model=ref.name if ref.revision else None,
        base_model_relation=relation if ref.revision else None,
        **licence_of(final.source),
        library_name=library,
        pipeline_tag="text-generation",
        tags=["bitfold", name],
    )
    parts = [
        f"---\n{header.to_yaml()}\n---",
        f"# {markdown(ref.name)}, as {name}",
        f"Made by bitfold {version('bitfold')} from {markdown(ref.name)}"
        f"{f' ({pinned})' if pinned else ''}. The source model's licence applies.",
        *map(markdown, remarks),
        "## Loading",
        advice,
        code_block(code.replace("{auto}", auto), "sh" if name == "gguf" else "python"),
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


def command(params: dict[str, Any], revision: str | None, formats: list[ExportFormat]) -> str:
    """The call of `bitfold quantize` with these parameters."""
    usual, given = flatten(Params().model_dump()), flatten(params) | {"model.revision": revision}
    name = given.pop("model.name", usual["model.name"])
    given.pop("train.keep_epochs", None)  # It needs a project, and changes no weight.
    options = [
        f"bitfold quantize {shlex.quote(str(name))} -o out",
        *(f"--format {own}" for own in formats),
        *(
            f"-S {shlex.quote(f'{key}={override(value)}')}"
            for key, value in given.items()
            if value != usual.get(key)
        ),
    ]
    return " \\\n    ".join(options)
