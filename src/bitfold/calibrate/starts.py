"""Where training starts from: grids, positions, masks and static activation ranges."""

from collections import Counter

from torch import Tensor

from bitfold.calibrate.masks import choose_masks
from bitfold.config.jobs import CalibrateJob
from bitfold.data.store import TokenRow
from bitfold.files import Metrics, hash_values
from bitfold.models.activations import observe_ranges, range_tensors
from bitfold.models.calibration import Calibration, LayerStart
from bitfold.models.checkpoint import Changes
from bitfold.models.loading import best_device
from bitfold.models.structure import Model
from bitfold.quant.grid import Grid
from bitfold.quant.positions import PositionFormat, loftq
from bitfold.quant.weight import QuantizedWeight
from bitfold.solve.rounding import calibration_inputs, place_layers

WIDEST_FIXED_POINT = 6  # which leaves two bits for the fraction


def calibrate(model: Model, job: CalibrateJob, rows: list[TokenRow]) -> tuple[Calibration, Metrics]:
    """With static activation ranges, this leaves the model rounded and with quantizers."""
    device = best_device()
    inputs = calibration_inputs(rows, model, device)
    calibration = Calibration()
    rounded = Changes(activations=job.activations)
    events = Counter(damping_retries=0)
    if job.masking:
        calibration.masks = choose_masks(model, job.masking, rows, job.seed, device)
        calibration.block_size = job.masking.block_size
    if job.rounding:
        for name, grid, positions in place_layers(model, job.rounding, inputs, device, events):
            calibration.starts[name] = _start(grid, positions, job)
            if job.activations:
                rounded.layers[name] = QuantizedWeight.from_positions(positions, grid)
    if job.activations:
        observe_ranges(rounded.apply(model).to(device), inputs)
        calibration.ranges = range_tensors(model)
    metrics = {
        "layers": len({*calibration.starts, *calibration.masks}),
        "samples": len(rows),
        "sample_sha256": hash_values(rows),
        **events,
    }
    if calibration.masks:
        metrics["blocks"] = sum(int(mask.sum()) for mask in calibration.masks.values())
    return calibration, metrics


def _start(grid: Grid, positions: Tensor, job: CalibrateJob) -> LayerStart:
    scheme, storage = grid.scheme, job.storage
    if storage == "auto":
        storage = "fixed" if scheme.width <= WIDEST_FIXED_POINT else "float16"
    adapter = None
    if job.loftq_rank:
        a, b = loftq(positions, scheme, job.loftq_rank)
        positions = positions.clamp(scheme.lo, scheme.hi) - a @ b
        adapter = a.cpu(), b.cpu()
    stored_as = PositionFormat(storage, scheme, (positions.shape[0], positions.shape[1]))
    return LayerStart(grid.to("cpu"), stored_as.store(positions).cpu(), stored_as, adapter)
