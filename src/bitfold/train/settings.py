"""The defaults that depend on where a run starts from, and on what it minimizes."""

import math
from pathlib import Path
from statistics import fmean

from bitfold.checkpoint.manifest import Manifest, read_manifest
from bitfold.config.jobs import TrainJob
from bitfold.config.methods import MOST_DEFAULT_STEPS, STEPS
from bitfold.config.params import TrainParams
from bitfold.data.store import TokenRows
from bitfold.train.batches import steps_per_epoch

# To distil a guided start, below each mean width. Above them, steps gain too little for their time.
STEPS_BELOW = {2.5: MOST_DEFAULT_STEPS, 3.5: 24}
# Whoever sets any other key of `train` expects steps.
PASSIVE = {
    *("method", "also", "precision", "gradient_checkpointing"),
    *("validate_every", "validation_rows"),
}
# The solver has set later codes to offset earlier ones, so a move costs even at a cell's edge.
CENTRING = 0.5


def settled(job: TrainJob, start: Manifest, rows: TokenRows) -> TrainParams:
    """As the run will record them."""
    train, near_best = (
        job.train,
        job.train.distils and start.solver == "guided" and job.train.traits.rounds,
    )
    steps = train.steps
    if steps is None and not train.epochs:
        usual = steps_per_epoch(rows, train) if train.tunes else STEPS
        steps = _steps_by_width(job, start) if near_best else usual
    recomputes = train.gradient_checkpointing
    if recomputes == "auto":
        recomputes = int(rows.lengths().max()) > job.recomputes_above
    centring = train.centring
    if job.earlier:  # What trained is relative to it.
        centring = (read_manifest(Path(job.earlier.state)).train or train).centring
    elif centring is None and near_best and "centring" in train.traits.reads:
        centring = CENTRING
    return train.model_copy(
        update={"steps": steps, "centring": centring, "gradient_checkpointing": recomputes}
    )


def _steps_by_width(job: TrainJob, start: Manifest) -> int:
    layers = [start.layers[name] for name in job.targets]
    bits = fmean((own.scheme.bits for own in layers), [math.prod(own.shape) for own in layers])
    steps = [steps for width, steps in STEPS_BELOW.items() if bits < width]
    if any(own.cost is not None for own in layers):  # Beside a budget's time, they are cheap.
        steps.append(min(STEPS_BELOW.values()))
    changed = job.train.model_dump(exclude_defaults=True).keys() - PASSIVE
    asked = changed or job.train.method not in ("lr_qat", "scales")
    # The solver knows nothing of rounded activations.
    return max([STEPS if asked or job.activations else 0, *steps])
