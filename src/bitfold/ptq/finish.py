"""Quantizing the layers and activations that training left in float."""

from torch import Tensor

from bitfold.config.jobs import PtqJob
from bitfold.data.store import TokenRow
from bitfold.models.activations import observe_ranges, range_tensors
from bitfold.models.checkpoint import Changes
from bitfold.models.loading import best_device
from bitfold.models.structure import Model, shape_of
from bitfold.quant.grid import Grid
from bitfold.quant.weight import QuantizedWeight
from bitfold.solve.journal import Journal
from bitfold.solve.rounding import calibration_inputs, place_layers


def _codes(grid: Grid, positions: Tensor) -> dict[str, Tensor]:
    return QuantizedWeight.from_positions(positions, grid).tensors()


def quantize_rest(model: Model, job: PtqJob, rows: list[TokenRow], journal: Journal) -> Changes:
    """Changes the model, which is on the CPU, in place."""
    device = best_device()
    inputs = calibration_inputs(rows, model, device)
    changes = Changes(activations=job.activations)
    if job.rounding:
        place_layers(model, job.rounding, inputs, device, _codes, journal)
        for name, scheme in job.rounding.plan.items():
            shape = shape_of(model.get_submodule(name))
            changes.layers[name] = QuantizedWeight.from_tensors(journal.layers[name], scheme, shape)
    changes.apply(model, note_errors=True)
    if job.activations and job.activations.range != "dynamic":
        observe_ranges(model.to(device), inputs)
        changes.floats = range_tensors(model.cpu())
    return changes
