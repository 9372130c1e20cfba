"""Every `auto`, and every default that depends on another value. docs/methods.md gives the rules.

Most are settled before any work. `settle_training` has those that need the tokens or the allocated
bits. Two need the model itself: whether it bears bfloat16, and the learning rates.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from bitfold.checkpoint.manifest import Manifest, read_manifest
from bitfold.config.jobs import TrainJob
from bitfold.config.layout import Layout, Target
from bitfold.config.methods import MOST_DEFAULT_STEPS, STEPS
from bitfold.config.params import FLOAT_BITS, USUAL_BITS, Params, TrainParams
from bitfold.config.solver import Measurement, Schemes, Solver, SolverSettings, mean_block_bits
from bitfold.errors import BitfoldError
from bitfold.export.table import storages
from bitfold.formats.scheme import Search
from bitfold.machine import LARGE_MODEL

DAMPING = {"rtn": 0.01, "gptq": 0.01, "guided": None}
DRIFT_BELOW = 3.5  # bits. From there on, correcting drift gains nothing on unseen text.
# To distil a guided start, below each mean of bits. Above them, steps gain too little.
STEPS_BELOW = {2.5: MOST_DEFAULT_STEPS, 3.5: 24}
BITS_OF_SCALES = 0.5  # a weight
# Whoever sets any other key of `train` expects steps.
PASSIVE_KEYS = {
    *("method", "also", "precision", "gradient_checkpointing"),
    *("validate_every", "validation_rows"),
}
# The solver has set later codes to offset earlier ones, so a move costs even at a cell's edge.
CENTRING = 0.5
MOST_KEPT_ACTIVATIONS = 1e9  # bytes, under `gradient_checkpointing: auto`


def with_method(params: Params) -> Params:
    """Settle `train.method: auto`, and drop a method that has no rounded weight to train."""
    train, quant, calibrate = params.train, params.quant, params.calibrate
    if train.method == "auto":
        # After the guided solver, a short distillation gains nothing by moving codes.
        is_plain = not _shaping_keys(train) and (calibrate.init, calibrate.storage) == (
            "guided",
            "auto",
        )
        scales = {"method": "scales", "also": ["norms"] if train.also is None else train.also}
        train = train.model_copy(update=scales if is_plain else {"method": "lr_qat"})
        params = params.model_copy(update={"train": train})
    choices = [
        (quant.type, quant.bits or USUAL_BITS),
        *((rule.type, rule.bits) for rule in quant.layers),
    ]
    quantizes = any(named or bits not in (None, FLOAT_BITS) for named, bits in choices)
    if not params.train.traits.rounds or quant.has_budget or quantizes:
        return params
    if params.train.tunes:
        raise BitfoldError(
            f"train.method {params.train.method} trains rounded weights, and quant.bits is 16. To "
            "tune in float, use full, lora, qlora or sparse."
        )
    return _without_training(params, params.ptq.method)


def without_idle_training(params: Params, layout: Layout, schemes: Schemes) -> Params:
    """Turn a quantization-aware run of no steps into PTQ by the solver of its start."""
    train, quant, solver = params.train, params.quant, params.calibrate.init
    bits = mean_block_bits(schemes, layout.targets)
    if not train.traits.rounds or bits is None or train.epochs:
        return params
    has_activations = bool(quant.act_bits or quant.kv_bits or quant.kv_type)
    steps = expected_steps(params, layout, schemes)
    # Each of these has a use for the train stage even if it takes no step.
    uses = train.start_from, train.hessian_draws, train.tensorboard, train.parts - {"norms"}
    needs_stage = any(uses) or has_activations
    has_two_solvers = schemes.keys() - layout.layers.keys() and not rounds_outside_early(params)
    if steps != 0 or needs_stage or has_two_solvers:
        return params
    return _without_training(params, solver)


def expected_steps(params: Params, layout: Layout, schemes: Schemes) -> int | None:
    """Return the steps as far as they are known before the work. None: those of whole epochs."""
    train, quant = params.train, params.quant
    if train.epochs or train.steps is not None or train.tunes:
        return None if train.epochs else train.steps
    if not (train.distils and train.traits.rounds and params.calibrate.init == "guided"):
        return STEPS
    has_activations = bool(quant.act_bits or quant.kv_bits or quant.kv_type)
    return _steps_after_guided(train, _expected_bits(params, layout, schemes), has_activations)


def _expected_bits(params: Params, layout: Layout, schemes: Schemes) -> float:
    """Under a size this is a guess, since the blocks' bits are not yet allocated."""
    bits = params.quant.target_bits or bits_within(params.quant.max_bytes, layout, schemes)
    return bits or mean_block_bits(schemes, layout.targets) or FLOAT_BITS


def bits_within(size: int | None, layout: Layout, schemes: Schemes) -> float | None:
    """Estimate the mean bits of a code in a file of `size` bytes, before they are allocated."""
    if not size:
        return None
    quantized = sum(layout.targets[name].size for name in schemes)
    floats = max(layout.weights - quantized, 0) * (4 if layout.dtype == "float32" else 2)
    return 8 * (size - floats) / quantized - BITS_OF_SCALES


def _without_training(params: Params, solver: Solver) -> Params:
    train = params.train.model_copy(update={"method": "none", "also": None})
    ptq = params.ptq.model_copy(update={"method": solver})
    return params.model_copy(update={"train": train, "ptq": ptq})


def rounds_outside_early(params: Params) -> bool:
    """Return whether the embeddings and the head are rounded with the start of training.

    Training then meets them as they will ship. That needs their curvatures.
    """
    return bool(params.quant.max_mb) or params.calibrate.init == "guided"


def measurement(
    params: Params, layout: Layout, solver: Solver, targets: dict[str, Target]
) -> Measurement:
    return Measurement(
        targets=targets,
        block_groups=layout.block_groups,
        hessians=solver == "gptq",
        curvatures=solver == "guided" or params.quant.has_budget,
        output_curvatures=solver == "guided",
        use_bfloat16=params.calibrate.precision == "auto",
        seed=params.seed,
    )


def solver_settings(
    params: Params, layout: Layout, solver: Solver, integer_kernels: bool
) -> SolverSettings:
    quant, damping = params.quant, params.calibrate.damping
    positive = integer_kernels or bool(quant.act_bits and quant.act_symmetric is True)
    return SolverSettings(
        method=solver,
        search=Search(quant.range, quant.range_p, quant.percentile, solver != "rtn", positive),
        damping=DAMPING[solver] if damping is None else damping,
        drift_below=drift_below(params, layout) if solver == "guided" else 0,
        dtype=layout.dtype,
        fixed=[key for s in storages(params.export.formats, layout) for key in s.fixed],
    )


def drift_below(params: Params, layout: Layout) -> float:
    asked, obstacle = params.calibrate.drift, layout.drift_obstacle
    if asked is True and obstacle:
        raise BitfoldError(f"calibrate.drift cannot be corrected in a model {obstacle}")
    if obstacle or not asked:
        return 0
    return DRIFT_BELOW if asked == "auto" else FLOAT_BITS


def expects_drift(params: Params, layout: Layout, schemes: Schemes) -> bool:
    solver = params.calibrate.init if params.train.traits.rounds else params.ptq.method
    bits = _expected_bits(params, layout, schemes)
    return solver == "guided" and bits < drift_below(params, layout)


def position_storage(params: Params, layout: Layout) -> str:
    """A small model keeps fractions that `scales` has no use for, so that methods share a start."""
    asked, train = params.calibrate.storage, params.train
    if train.traits.trains == "weights" and params.calibrate.init == "rtn":
        return "none"  # It trains the source's own weights.
    if asked == "auto" and not train.moves_codes and layout.weights > LARGE_MODEL:
        return "integer"
    return asked


def longest_row_kept(params: Params, layout: Layout) -> int:
    """Return the longest row whose activations `gradient_checkpointing: auto` keeps."""
    per_token = 4 * params.train.batch_size * layout.activations(layout.layers.values())
    return int(MOST_KEPT_ACTIVATIONS / per_token)


def settle_training(job: TrainJob, start: Manifest, row_lengths: Sequence[int]) -> TrainParams:
    """Return the job's `train` as the run will use and record it."""
    train = job.train
    refines_guided = train.distils and train.traits.rounds and start.solver == "guided"
    settled: dict[str, object] = {}
    if train.steps is None and not train.epochs:
        settled["steps"] = train.steps_per_epoch(len(row_lengths)) if train.tunes else STEPS
        if refines_guided:
            layers = [start.layers[name] for name in job.targets]
            sizes = [math.prod(layer.shape) for layer in layers]
            bits = fmean([layer.scheme.bits for layer in layers], sizes)
            settled["steps"] = _steps_after_guided(train, bits, bool(job.activations))
    if train.gradient_checkpointing == "auto":
        settled["gradient_checkpointing"] = max(row_lengths) > job.longest_row_kept
    if job.earlier:  # What trained is relative to its centring.
        settled["centring"] = (read_manifest(Path(job.earlier.state)).train or train).centring
    elif train.centring is None and refines_guided and "centring" in train.traits.reads:
        settled["centring"] = CENTRING
    return train.model_copy(update=settled)


def _shaping_keys(train: TrainParams) -> set[str]:
    return train.model_dump(exclude_defaults=True).keys() - PASSIVE_KEYS


def _steps_after_guided(train: TrainParams, bits: float, has_activations: bool) -> int:
    steps = [count for limit, count in STEPS_BELOW.items() if bits < limit]
    # The solver knows nothing of rounded activations.
    if _shaping_keys(train) or train.method not in ("lr_qat", "scales") or has_activations:
        steps.append(STEPS)
    return max(steps, default=0)
