"""Putting a plan's layers on their grids, by rounding to nearest, GPTQ or the guided solver."""

import torch

from bitfold.config.jobs import Rounding
from bitfold.console import notice, progress
from bitfold.data.batches import inference_batches
from bitfold.data.store import TOKENS, Rows, TokenRow
from bitfold.models.equalization import Equalization
from bitfold.models.structure import Model, block_layers
from bitfold.quant.scheme import Scheme
from bitfold.solve.fisher import measure_curvature
from bitfold.solve.guided import damp
from bitfold.solve.journal import Journal
from bitfold.solve.placer import WIDTHS, Inputs, Keep, Placer


def calibration_rows(samples: int) -> list[TokenRow]:
    """The first rows of the training split, which tokenize has shuffled by the seed."""
    rows = Rows(TOKENS / "train.arrow").first(samples) if samples else []
    if len(rows) < samples:
        notice(f"calibrate.samples is {samples}, but data.train has only {len(rows)} rows")
    return rows


def calibration_inputs(rows: list[TokenRow], model: Model, device: torch.device) -> Inputs:
    return [batch.inputs for batch in inference_batches(rows, model.config, device, padding=False)]


def place_layers(
    model: Model,
    rounding: Rounding,
    inputs: Inputs,
    dtype: torch.dtype,
    keep: Keep,
    journal: Journal,
) -> tuple[dict[str, Scheme], Equalization]:
    """Add to the journal what `keep` makes of each missing layer's grid and unrounded positions.

    Returns the plan with its allotted widths. `dtype` is the source's. The model is left as it was.
    """
    placer = Placer(model, rounding, keep, journal)
    in_blocks = [name for name in block_layers(model) if name in rounding.plan]
    guided = rounding.solver == "guided" and any(name not in journal.layers for name in in_blocks)
    curvatures = []
    if guided or (rounding.budget and WIDTHS not in journal.layers):
        curvatures = measure_curvature(model, in_blocks, inputs, placer.device, guided)
        for curvature in curvatures:
            damp(curvature, rounding.damping)
    if guided:
        placer.equalize(curvatures, dtype)
    if rounding.budget:
        placer.allot(curvatures, rounding.budget)
    # Each is freed once it has served.
    for _ in progress(range(len(curvatures)), "Guided", "input") if guided else ():
        placer.guide(curvatures.pop(0))
    del curvatures
    placer.round_to_nearest()
    placer.gptq(inputs)
    return placer.plan, journal.equalization
