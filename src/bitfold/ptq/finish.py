"""Quantizing the layers and activations that training left in float."""

from collections import Counter

from bitfold.config.jobs import PtqJob
from bitfold.data.store import TokenRow
from bitfold.models.activations import observe_ranges, range_tensors
from bitfold.models.checkpoint import Changes
from bitfold.models.loading import best_device
from bitfold.models.structure import Model
from bitfold.quant.weight import QuantizedWeight
from bitfold.solve.rounding import calibration_inputs, place_layers


def quantize_rest(model: Model, job: PtqJob, rows: list[TokenRow]) -> tuple[Changes, Counter[str]]:
    """Changes the model, which is on the CPU, in place."""
    device = best_device()
    inputs = calibration_inputs(rows, model, device)
    changes = Changes(activations=job.activations)
    events: Counter[str] = Counter()
    if job.rounding:
        for name, grid, positions in place_layers(model, job.rounding, inputs, device, events):
            changes.layers[name] = QuantizedWeight.from_positions(positions, grid)
    changes.apply(model, note_errors=True)
    if job.activations and job.activations.range != "dynamic":
        observe_ranges(model.to(device), inputs)
        changes.floats = range_tensors(model.cpu())
    return changes, events
