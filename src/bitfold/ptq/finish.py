"""Quantizing the layers and activations that training left in float."""

from torch import Tensor

from bitfold.config.jobs import PtqJob
from bitfold.data.store import TokenRow
from bitfold.models.activations import observe_ranges, range_tensors
from bitfold.models.checkpoint import Changes
from bitfold.models.equalization import Equalization
from bitfold.models.loading import best_device, source_dtype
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
    changes, equalization = Changes(activations=job.activations), Equalization()
    if job.rounding:
        dtype = source_dtype(job.model)
        plan, equalization = place_layers(model, job.rounding, inputs, dtype, _codes, journal)
        changes.floats = equalization.floats
        for name, scheme in plan.items():
            shape = shape_of(model.get_submodule(name))
            changes.layers[name] = QuantizedWeight.from_tensors(journal.layers[name], scheme, shape)
    changes.apply(model, note_errors=equalization)
    if job.activations and job.activations.range != "dynamic":
        observe_ranges(model.to(device), inputs)
        changes.floats |= range_tensors(model.cpu())
    return changes
