"""The core, as `calibrate` and `ptq` use it: for the start of training, and for the final model."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic

import torch
from torch import Tensor

from bitfold.checkpoint.calibration import Calibration, LayerStart
from bitfold.checkpoint.changes import Changes
from bitfold.checkpoint.manifest import MANIFEST, read_manifest
from bitfold.config.jobs import ROWS_FOR_MASKS, CalibrateJob, PtqJob, Rounding, Start
from bitfold.config.solver import Measurement
from bitfold.core.allocate import allocate, estimate_costs
from bitfold.core.equalize import Equalization
from bitfold.core.measure import Statistics, measure
from bitfold.core.problem import make_problem
from bitfold.core.solve import Keep, Layer, Solution, keep_codes, round_table, solve
from bitfold.data.batches import inference_batches
from bitfold.data.store import TokenFiles, TokenRow
from bitfold.devices import best_device
from bitfold.files import Metrics, hash_values
from bitfold.formats.grid import Grid
from bitfold.formats.positions import PositionStorage
from bitfold.formats.scheme import Search
from bitfold.formats.weight import QuantizedWeight
from bitfold.methods.masks import choose_masks
from bitfold.models.activations import observe_ranges, range_tensors
from bitfold.models.graph import Model, distinct_tensors
from bitfold.models.load import cast_if_exact
from bitfold.models.stream import Batches
from bitfold.run.resolve.code import code_fingerprint, library_versions
from bitfold.run.workspace import Workspace
from bitfold.store import Store
from bitfold.tensorfile import AnyTensor, Computed, loaded

# The modules that decide the statistics. An edit of the solver alone leaves those as they are.
MEASURING = "bitfold.core.measure", "bitfold.data.batches", "bitfold.models.load"


@dataclass(frozen=True)
class Stores:
    statistics: Store
    costs: Store  # and gains. Like the statistics, they serve every size.
    work: Store  # of this run alone

    @classmethod
    def inside(cls, store: Store) -> "Stores":
        return cls(store.within("statistics"), store.within("costs"), store.within("work"))


@contextmanager
def open_stores(
    job: CalibrateJob | PtqJob, measurement: Measurement | None, workspace: Workspace
) -> Iterator[Stores]:
    """Where nothing trains, `ptq` finds the statistics that `calibrate` stored."""
    inputs = [TokenFiles(workspace.folder("tokenize")).calibration_file(job.samples)]
    fused = workspace.folder("fuse")
    tuned = isinstance(job, PtqJob) and not read_manifest(fused).changes_nothing
    if tuned:
        inputs.append(fused / MANIFEST)
    shared, device = None, best_device().type  # It decides how the text is batched.
    if measurement and measurement.needs_text:
        given = job.model_dump(include={"model", "samples"}), measurement.model_dump(), device
        code = list(map(code_fingerprint, MEASURING)), library_versions(MEASURING[0])
        key = hash_values(given, code, list(map(workspace.hash, inputs)))[:24]
        shared = workspace.statistics(key, tuned)
    with (
        workspace.resuming(hash_values(workspace.run_key(job, *inputs), device)[:24]) as work,
        shared or nullcontext(work) as statistics,
    ):
        yield Stores(statistics, statistics.within("solver", job.code), work)


def windows_of(rows: list[TokenRow], model: Model) -> Batches:
    return [b.inputs for b in inference_batches(rows, model.config, best_device(), padding=False)]


@dataclass(frozen=True)
class Rounded(Generic[Layer]):
    solution: Solution[Layer]
    equalization: Equalization
    costs: dict[str, float]  # the KL that a budget expects each layer to add
    metrics: Metrics


def round_layers(
    statistics: Statistics,
    rounding: Rounding,
    keep: Keep[Layer],
    stores: Stores,
    deferred: Collection[str] = (),
) -> Rounded[Layer]:
    """Allocate any budget, and solve every layer but the `deferred` ones."""
    problem = make_problem(statistics, rounding.schemes, rounding.solver, stores.costs)
    schemes, expected = rounding.schemes, {}
    if rounding.budget:
        costs = estimate_costs(problem, rounding.budget, stores.costs)
        schemes = schemes | allocate(costs, rounding.budget)
        expected = {name: float(f"{costs[name][schemes[name]]:.4g}") for name in schemes}
    schemes = {name: scheme for name, scheme in schemes.items() if name not in deferred}
    solution = solve(problem, schemes, keep, stores.work)

    metrics = {"damping_retries": solution.damping_retries}
    if rounding.solver.method == "guided":
        metrics["equalized_layers"] = len(problem.equalization.columns)
        metrics["drift_corrected_layers"] = solution.drift_corrected_layers
    return Rounded(solution, problem.equalization, expected, metrics)


def calibrate(
    model: Model, job: CalibrateJob, rows: list[TokenRow], stores: Stores
) -> tuple[Calibration, Metrics]:
    """Measure the model, and find the start and the masks of a method that will train.

    Observing static activation ranges leaves the model rounded, and with quantizers.
    """
    calibration, windows, device = Calibration(), windows_of(rows, model), best_device()
    metrics: Metrics = {"samples": len(rows), "sample_sha256": hash_values(rows)}
    metrics["damping_retries"] = 0
    if job.measurement:
        statistics = measure(model, windows, job.measurement, device, stores.statistics)
        calibration.routes = statistics.routes
        if not job.start:
            return calibration, {"layers": len(job.measurement.targets)} | metrics
        keep = partial(_keep_start, job.start)
        rounded = round_layers(statistics, job.start.rounding, keep, stores, job.start.deferred)
        calibration.starts, calibration.costs = rounded.solution.layers, rounded.costs
        calibration.equalization = rounded.equalization
        calibration.solver = job.start.rounding.solver.method
        metrics |= rounded.metrics
    if job.masking:
        most = job.samples if isinstance(job.samples, int) else ROWS_FOR_MASKS
        choose = partial(choose_masks, model, job.masking, rows[:most], job.seed, device)
        calibration.masks = stores.work.get("masks", choose)
        calibration.block_size = job.masking.block_size
        metrics["blocks"] = sum(int(mask.sum()) for mask in calibration.masks.values())
    if job.activations:
        layers = {
            name: QuantizedWeight.from_positions(
                start.first_codes(model.get_submodule(name)), start.grid
            )
            for name, start in calibration.starts.items()
        }
        Changes(layers, dict(calibration.equalization.floats), activations=job.activations).apply(
            model
        )
        observe_ranges(model.to(device), windows)
        calibration.ranges = range_tensors(model)
    return calibration, {"layers": len({*calibration.starts, *calibration.masks})} | metrics


def _keep_start(start: Start, name: str, grid: Grid, positions: Tensor) -> LayerStart:
    """No method moves the codes of the embeddings or the head, so those keep only their codes."""
    target = start.rounding.measurement.targets[name]
    kind, rank = (start.storage, start.loftq_rank) if target.block else ("integer", None)
    storage = PositionStorage.choose(kind, grid.scheme, (target.rows, target.columns))
    return LayerStart.of(grid, positions, storage, rank)


def quantize_rest(
    model: Model, job: PtqJob, rows: list[TokenRow], stores: Stores
) -> tuple[Changes, Metrics]:
    """Quantize the layers and activations that are still float. Changes the model in place."""
    changes, windows = Changes(activations=job.activations), windows_of(rows, model)
    metrics: Metrics = {"sample_sha256": hash_values(rows), "damping_retries": 0}
    if rounding := job.rounding:
        statistics = measure(model, windows, rounding.measurement, best_device(), stores.statistics)
        rounded = round_layers(statistics, rounding, keep_codes, stores)
        changes.layers = _unread(rounded.solution.layers)
        changes.floats = dict(rounded.equalization.floats)
        changes.costs, changes.routes = rounded.costs, statistics.routes
        changes.measure_errors(model, rounded.equalization)
        metrics |= rounded.metrics
    for name, scheme in job.tables.items():
        table = partial(round_table, model.get_submodule(name), scheme, Search(feedback=False))
        changes.layers[name] = stores.work.get(name, table)
    changes.apply(model)
    if job.float_type:
        floats = _rounded_floats(model, getattr(torch, job.float_type), job.exempt)
        Changes(floats=floats).apply(model)
        changes.floats |= floats
    if job.activations and job.activations.observes:
        observe_ranges(model.to(best_device()), windows)
        changes.floats |= range_tensors(model.cpu())
    return changes, metrics


def _unread(layers: Mapping[str, QuantizedWeight]) -> dict[str, QuantizedWeight]:
    """Return weights that are taken from the store at each use."""

    def read(name: str, key: str) -> Tensor:
        return loaded(layers[name].stored[key])

    return {
        name: replace(
            weight,
            stored={
                key: Computed.like(tensor, partial(read, name, key))
                for key, tensor in weight.stored.items()
            },
        )
        for name, weight in layers.items()
    }


def _rounded_floats(
    model: Model, dtype: torch.dtype, exempt: Iterable[str]
) -> dict[str, AnyTensor]:
    """Return the float tensors that rounding to `dtype` changes, rounded."""
    floats = distinct_tensors(model).without(set(exempt)).unread()
    return {
        key: Computed(tuple(tensor.shape), dtype, partial(Tensor.to, dtype=dtype), (tensor,))
        for key, tensor in floats.items()
        if tensor.dtype.is_floating_point
        and "_quantizer." not in key
        and cast_if_exact(loaded(tensor), dtype).dtype != dtype
    }
