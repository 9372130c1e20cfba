"""The model card that goes with every export."""

import json
from importlib.metadata import version
from typing import Any

import yaml
from huggingface_hub import ModelCardData

from bitfold.config.jobs import ModelRef, Source
from bitfold.config.params import ExportFormat
from bitfold.report.summary import Figure
from bitfold.report.text import code_block, markdown, markdown_table

_TRANSFORMERS = """from transformers import {auto}, AutoTokenizer

model = {auto}.from_pretrained(FOLDER)
tokenizer = AutoTokenizer.from_pretrained(FOLDER)"""
_FLOAT32 = "Computing in a 16-bit type would round the weights again."
LOADING: dict[ExportFormat, tuple[str, str]] = {
    "compressed-tensors": (
        f"Install transformers and compressed-tensors. {_FLOAT32}",
        _TRANSFORMERS,
    ),
    "dense": (_FLOAT32, _TRANSFORMERS),
    "gguf": ("With llama.cpp:", 'llama-completion -m model.gguf -p "Once upon a time"'),
    "peft": (
        "With peft. An adapter from qlora belongs on the base in NF4 with double quantization.",
        "from peft import PeftModel\n\nmodel = PeftModel.from_pretrained(base_model, FOLDER)",
    ),
    "bitfold": ("With bitfold:", "import bitfold\n\nmodel = bitfold.load(FOLDER).model"),
}


def model_card(
    name: ExportFormat,
    ref: ModelRef,
    seq2seq: bool,
    params: dict[str, Any],
    remarks: list[str],
    figures: list[Figure] | None = None,
    data: dict[str, list[Source]] | None = None,
    records: dict[str, Any] | None = None,
) -> str:
    origin = (
        f"revision {ref.revision}"
        if ref.revision
        else ref.fingerprint and f"SHA-256 {ref.fingerprint}"
    )
    advice, code = LOADING[name]
    auto = "AutoModelForSeq2SeqLM" if seq2seq else "AutoModelForCausalLM"
    header = ModelCardData(base_model=ref.name if ref.revision else None, tags=["bitfold", name])
    parts = [
        f"---\n{header.to_yaml()}\n---",
        f"# {markdown(ref.name)}, as {name}",
        f"Made by bitfold {version('bitfold')} from {markdown(ref.name)}"
        f"{f' ({origin})' if origin else ''}. The source model's licence applies.",
        *remarks,
        "## Loading",
        advice,
        code_block(code.replace("{auto}", auto), "sh" if name == "gguf" else "python"),
    ]
    if figures:
        rows = [figure.cells() for figure in figures]
        parts += ["## Measured", markdown_table(["", "Original", "Final"], rows)]
    if data:
        rows = [[split, s.name, s.fingerprint] for split, found in data.items() for s in found]
        parts += ["## Data", markdown_table(["Split", "Source", "Hash or commit"], rows)]
    if records:
        parts += ["## Protocols and samples", code_block(json.dumps(records, indent=2), "json")]
    parts += ["## Parameters", code_block(yaml.safe_dump(params, sort_keys=False), "yaml")]
    return "\n\n".join(parts) + "\n"
