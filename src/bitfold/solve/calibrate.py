"""What happens around the rounding: before training, and after it."""

from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from bitfold.checkpoint.calibration import Calibration
from bitfold.checkpoint.changes import Changes
from bitfold.config.jobs import CalibrateJob, PtqJob, Rounding
from bitfold.data.batches import inference_batches
from bitfold.data.store import TokenRow
from bitfold.files import Metrics, hash_values
from bitfold.formats.weight import QuantizedWeight
from bitfold.models.activations import observe_ranges, range_tensors
from bitfold.models.graph import Model, distinct_tensors
from bitfold.models.load import best_device, source_dtype
from bitfold.models.stream import Batches
from bitfold.solve.journal import Journal
from bitfold.solve.masks import choose_masks
from bitfold.solve.solve import round_layers
from bitfold.transforms.equalize import Equalization

MASKS = "<masks>"  # their entry in the journal


def calibrate(
    model: Model,
    job: CalibrateJob,
    rows: list[TokenRow],
    journal: Journal,
    kept: Path | None = None,
) -> tuple[Calibration, Metrics]:
    """Where training starts. Static activation ranges leave the model rounded, with quantizers."""
    found, batches = Calibration(), _batches(rows, model)
    if job.rounding:
        found = round_layers(model, job.rounding, batches, source_dtype(job.model), journal, kept)
    if job.masking:
        if MASKS not in journal.entries:
            journal.add({MASKS: choose_masks(model, job.masking, rows, job.seed, best_device())})
        found.masks, found.block_size = journal.entries[MASKS], job.masking.block_size
    if job.activations:
        layers = {
            name: QuantizedWeight.from_positions(
                start.first_codes(model.get_submodule(name)), start.grid
            )
            for name, start in found.starts.items()
        }
        Changes(layers, found.floats, activations=job.activations).apply(model)
        observe_ranges(model.to(best_device()), batches)
        found.ranges = range_tensors(model)
    metrics = {"layers": len({*found.starts, *found.masks}), "samples": len(rows)}
    if found.masks:
        metrics["blocks"] = sum(int(mask.sum()) for mask in found.masks.values())
    return found, metrics | _metrics(job.rounding, found, rows, journal)


def quantize_rest(
    model: Model, job: PtqJob, rows: list[TokenRow], journal: Journal, kept: Path | None = None
) -> tuple[Changes, Metrics]:
    """Quantize the layers and activations that are still float. Changes the model in place."""
    found, batches = Calibration(), _batches(rows, model)
    if job.rounding:
        found = round_layers(model, job.rounding, batches, source_dtype(job.model), journal, kept)
    layers = {name: start.rounded() for name, start in found.starts.items()}
    changes = Changes(
        layers, found.floats, activations=job.activations, costs=found.costs, routes=found.routes
    )
    changes.measure_errors(model, found.transforms)
    changes.apply(model)
    if job.float_type:
        narrowed = _rounded_floats(model, getattr(torch, job.float_type), job.exempt)
        Changes(floats=narrowed).apply(model)
        changes.floats |= narrowed
    if job.activations and job.activations.observes:
        observe_ranges(model.to(best_device()), batches)
        changes.floats |= range_tensors(model.cpu())
    return changes, _metrics(job.rounding, found, rows, journal)


def _rounded_floats(model: Model, dtype: torch.dtype, exempt: Iterable[str]) -> dict[str, Tensor]:
    """The float tensors that rounding to `dtype` changes, after it."""
    floats = distinct_tensors(model).without(set(exempt))
    return {
        key: narrow.cpu()
        for key, tensor in floats.items()
        if tensor.is_floating_point()
        and "_quantizer." not in key
        and not (narrow := tensor.to(dtype).float()).equal(tensor)
    }


def _batches(rows: list[TokenRow], model: Model) -> Batches:
    return [b.inputs for b in inference_batches(rows, model.config, best_device(), padding=False)]


def _metrics(
    rounding: Rounding | None, found: Calibration, rows: list[TokenRow], journal: Journal
) -> Metrics:
    metrics = {
        "sample_sha256": hash_values(rows),
        "damping_retries": journal.events["damping_retries"],
    }
    if rounding and rounding.solver == "guided":
        equalized = (len(t.columns) for t in found.transforms if isinstance(t, Equalization))
        metrics["equalized_layers"] = sum(equalized)
        metrics["drift_corrected_layers"] = journal.events["drifted"]
    return metrics
