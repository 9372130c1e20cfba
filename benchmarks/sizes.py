"""KL against bytes in llama.cpp, beside llama-quantize: python -m benchmarks.sizes --help"""

import argparse
import shutil
from dataclasses import dataclass
from pathlib import Path

from benchmarks.llama_cpp import PROSE, Runtime
from benchmarks.project import Project
from benchmarks.tables import C4, WIKITEXT, standard_protocol
from bitfold.machine import prepare_process


@dataclass(frozen=True)
class Entry:
    model: str
    sizes: tuple[float, ...]  # ours, in MB
    peers: tuple[str, ...]  # llama-quantize's preset, and after a plus the embeddings' type


ENTRIES = {
    "SmolLM2-135M": Entry(
        "HuggingFaceTB/SmolLM2-135M",
        (91.72, 85, 78),
        (
            *("Q4_K_M", "Q4_K_M + Q5_1", "Q4_K_S + Q5_1", "IQ4_NL"),
            *("IQ4_NL + Q5_1", "IQ4_XS + Q5_0", "IQ4_XS + IQ4_NL"),
        ),
    ),
    "granite-4.0-350m": Entry(
        "ibm-granite/granite-4.0-350m",
        (208.17, 180, 154.3),
        (
            *("Q4_K_M", "Q4_K_S + Q5_K", "Q4_K_S + Q4_K", "IQ4_XS + IQ4_XS"),
            *("IQ3_M + Q4_K", "IQ3_S + IQ4_XS", "IQ3_XXS + IQ4_XS", "IQ3_XXS + IQ3_S"),
        ),
    ),
}


def make_peers(runtime: Runtime, entry: Entry) -> dict[str, dict[str, float]]:
    files = {}
    for name in entry.peers:
        preset, _, embeddings = name.partition(" + ")
        options = ["--token-embedding-type", embeddings] * bool(embeddings)
        files[name] = runtime.quantize(name, preset, *options)
    return files
