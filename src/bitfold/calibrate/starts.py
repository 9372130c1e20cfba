"""Where training starts from: grids, positions, masks and static activation ranges."""

from functools import partial

from torch import Tensor

from bitfold.calibrate.masks import choose_masks
from bitfold.config.jobs import CalibrateJob
from bitfold.data.store import TokenRow
from bitfold.files import Metrics, hash_values
from bitfold.models.activations import observe_ranges, range_tensors
from bitfold.models.calibration import Calibration, LayerStart
from bitfold.models.checkpoint import Changes
from bitfold.models.loading import best_device, source_dtype
from bitfold.models.structure import Model, shape_of
from bitfold.quant.grid import Grid
from bitfold.quant.positions import PositionFormat, loftq
from bitfold.quant.scheme import Scheme
from bitfold.quant.weight import QuantizedWeight
from bitfold.solve.journal import Journal
from bitfold.solve.rounding import calibration_inputs, place_layers

MASKS = "<masks>"  # their entry in the journal
WIDEST_FIXED_POINT = 6  # which leaves two bits for the fraction


def calibrate(
    model: Model, job: CalibrateJob, rows: list[TokenRow], journal: Journal
) -> tuple[Calibration, Metrics]:
    """With static activation ranges, this leaves the model rounded and with quantizers."""
    device = best_device()
    inputs = calibration_inputs(rows, model, device)
    calibration = Calibration()
    rounded = Changes(activations=job.activations)

    if job.masking:
        if MASKS not in journal.layers:
            journal.add({MASKS: choose_masks(model, job.masking, rows, job.seed, device)})
        calibration.masks, calibration.block_size = journal.layers[MASKS], job.masking.block_size
    if job.rounding:
        plan, calibration.equalization = place_layers(
            model, job.rounding, inputs, source_dtype(job.model), partial(_start, job), journal
        )
        rounded.floats = calibration.equalization.floats
        for name, scheme in plan.items():
            own, shape = journal.layers[name], shape_of(model.get_submodule(name))
            start = LayerStart.from_tensors(own, _format(job, scheme, shape))
            calibration.starts[name] = start
            if job.activations:
                rounded.layers[name] = QuantizedWeight(start.grid, shape, own["codes"])
    if job.activations:
        observe_ranges(rounded.apply(model).to(device), inputs)
        calibration.ranges = range_tensors(model)
    metrics = {
        "layers": len({*calibration.starts, *calibration.masks}),
        "samples": len(rows),
        "sample_sha256": hash_values(rows),
        "damping_retries": journal.events["damping_retries"],
    }
    if job.rounding and job.rounding.solver == "guided":
        metrics["equalized_layers"] = calibration.equalization.layers
    if calibration.masks:
        metrics["blocks"] = sum(int(mask.sum()) for mask in calibration.masks.values())
    return calibration, metrics


def _format(job: CalibrateJob, scheme: Scheme, shape: tuple[int, int]) -> PositionFormat:
    usual = "fixed" if scheme.width <= WIDEST_FIXED_POINT else "float16"
    return PositionFormat(usual if job.storage == "auto" else job.storage, scheme, shape)


def _start(job: CalibrateJob, grid: Grid, positions: Tensor) -> dict[str, Tensor]:
    scheme, adapter, codes = grid.scheme, None, {}
    if job.activations:
        codes["codes"] = QuantizedWeight.from_positions(positions, grid).packed
    if job.loftq_rank:
        a, b = loftq(positions, scheme, job.loftq_rank)
        positions = positions.clamp(scheme.lo, scheme.hi) - a @ b
        adapter = a.cpu(), b.cpu()
    stored_as = _format(job, scheme, (positions.shape[0], positions.shape[1]))
    start = LayerStart(grid.to("cpu"), stored_as.store(positions).cpu(), stored_as, adapter)
    return start.tensors() | codes
