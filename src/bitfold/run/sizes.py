"""The sizes that one command makes, each resolved, and the labels by which runtimes find them."""

import re
from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from bitfold.config.jobs import ExportJob
from bitfold.config.layout import Outline
from bitfold.config.params import GRID_KEYS, SIZE_KEYS, Params
from bitfold.config.reading import overlay, parse_params
from bitfold.devices import using
from bitfold.errors import BitfoldError
from bitfold.export.checksums import PROJECTOR
from bitfold.export.exporter import SizedExporter
from bitfold.export.gguf.exporter import USUAL_PRESET
from bitfold.export.table import exporter
from bitfold.files import hash_values
from bitfold.formats.scheme import GGML_TYPES, PLAIN_PRESETS, PRESET_BITS
from bitfold.plan.budget import file_bytes, running_bytes
from bitfold.plan.forecast import Forecast
from bitfold.run.resolve.probe import model_outline
from bitfold.run.stages.resolve import Resolved, job_files, make_jobs
from bitfold.run.workspace import Workspace

# Of `quant`, what may differ between the sizes of one folder.
PER_SIZE = (*SIZE_KEYS, "fit_context", *GRID_KEYS)
# A plain preset's name would promise its type. The widest file is all Q8_0.
FOR_SIZES = [name for name in PRESET_BITS if name not in PLAIN_PRESETS or name == "Q8_0"]
LABELS = re.compile("|".join(sorted({*PRESET_BITS, *GGML_TYPES}, key=len, reverse=True)), re.I)


@dataclass(frozen=True)
class Size:
    values: dict[str, Any]  # every key, as a project's params.yaml has them
    resolved: Resolved
    workspace: Workspace

    @classmethod
    def resolve(cls, values: dict[str, Any], workspace: Workspace) -> "Size":
        params = parse_params(values)
        with using(params.resources.device):
            return cls(values, make_jobs(params, workspace), workspace)

    @property
    def export(self) -> ExportJob:
        job = self.resolved.jobs["export"]
        assert isinstance(job, ExportJob)
        return job

    @property
    def forecast(self) -> Forecast:
        assert self.resolved.forecast, "a size is resolved for this machine"
        return self.resolved.forecast

    @property
    def is_gguf(self) -> bool:
        return self.export.settings.formats[0] == "gguf"

    @property
    def asked(self) -> dict[str, Any]:
        """The keys of `quant` that say how large it is."""
        quant = self.values["quant"]
        return {key: quant[key] for key in (*SIZE_KEYS, "fit_context") if quant.get(key)}

    @cached_property
    def files(self) -> dict[str, str]:
        return job_files(self.resolved)

    @cached_property
    def jobs(self) -> str:
        """A hash of all that decides the result."""
        return hash_values([self.files[name] for name in self.resolved.jobs], self.values)

    @property
    def series(self) -> str:
        """A hash that sizes share if they are of one model and text, and are scored alike."""
        values = deepcopy(self.values)
        values["quant"] = {k: v for k, v in values["quant"].items() if k not in PER_SIZE}
        data = self.export.model_dump(include={"data", "files"})
        return hash_values(values, self.files["baseline"], data)

    @cached_property
    def _outline(self) -> Outline | None:
        job = self.export
        if not isinstance(exporter(job.settings.formats[0]), SizedExporter):
            return None
        return self.resolved.outline or model_outline(job.model, job.settings, self.workspace)

    @cached_property
    def bytes(self) -> int:
        """Of the first export's weights, as they are expected before the work."""
        plan = self.resolved.plan
        if not self._outline:
            return round(self.forecast.exports)
        return file_bytes(plan.contents, self._outline, plan.tied, plan.budget)

    @cached_property
    def running(self) -> dict[str, int]:
        """What llama.cpp allocates besides the weights, by its purpose."""
        if not (self.is_gguf and self._outline):
            return {}
        return running_bytes(self.resolved.plan.params, self.export.layout, self._outline)

    @property
    def name(self) -> str | None:
        """The preset or the type that was asked for. Any other GGUF is labelled by its bits."""
        asked = self.asked
        if self.is_gguf and not asked and self.export.most_bytes:
            return USUAL_PRESET
        if self.is_gguf or asked.get("type"):
            return asked.get("preset") or asked.get("type")
        return f"{asked.get('max_mb') or round(self.bytes / 1e6, 1):g}MB"

    @property
    def bits(self) -> float:
        """Of the whole file, for each weight of the text model."""
        layout = self.export.layout
        towers = (t.size for t in layout.layers.values() if t.block in layout.idle_blocks)
        return 8 * self.bytes / (layout.weights - sum(towers))


def all_values(model: str, runs: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Return every key of each run, as a project's params.yaml has them, and no run twice."""
    found: list[dict[str, Any]] = []
    for given in runs:
        values = deepcopy(dict(given))
        params = parse_params(values)
        if "name" in params.model.model_fields_set and params.model.name != model:
            raise BitfoldError(f"the model is {model}, but model.name says {params.model.name}")
        if not params.export.formats:
            raise BitfoldError("export.formats is empty, so there would be no model to write")
        if params.train.keep_epochs:
            raise BitfoldError(
                "train.keep_epochs needs a project to keep them in: see `bitfold init`"
            )
        values = overlay(overlay(Params().model_dump(), values), {"model": {"name": model}})
        found += [values] * (values not in found)
    return found


def resolve_sizes(runs: list[dict[str, Any]], workspace: Workspace) -> list[Size]:
    """Return them from the largest, since the smallest is the likeliest to fail its checks."""
    sizes = [Size.resolve(values, workspace) for values in runs]
    return sorted(sizes, key=lambda size: -size.bytes) if sizes[1:] else sizes


def labels(wanted: Sequence[tuple[str | None, float]], taken: Collection[str]) -> list[str]:
    """Return a label for each (name, bits): its name if that is free, or a preset's of such bits.

    Ollama takes only known presets as tags, and llama.cpp looks for the label in files' names.
    """
    chosen: dict[int, str] = {}
    for at, (name, _) in enumerate(wanted):
        if name and name not in (*taken, *chosen.values()):
            chosen[at] = name
    rest = sorted((at for at in range(len(wanted)) if at not in chosen), key=lambda i: wanted[i][1])
    free = [preset for preset in FOR_SIZES if preset not in (*taken, *chosen.values())]
    if len(rest) > len(free):
        raise BitfoldError(
            f"a folder holds at most {len(FOR_SIZES)} sizes in MB, one for each label"
        )
    # Each takes the nearest label that leaves one for every larger size.
    for larger, at in zip(reversed(range(len(rest))), rest, strict=True):
        offered = free[: len(free) - larger]
        chosen[at] = min(offered, key=lambda preset: abs(PRESET_BITS[preset] - wanted[at][1]))
        free = free[free.index(chosen[at]) + 1 :]
    return [chosen[at] for at in range(len(wanted))]


def file_stem(model: str) -> str:
    """Return the model's name for its files, without what a runtime would take for a label."""
    name = LABELS.sub("", model.rpartition("/")[2])
    name = re.sub(f"{PROJECTOR}|imatrix", "", name, flags=re.I)
    return re.sub(r"[^\w.]+", "-", name, flags=re.A).strip("-._") or "model"
