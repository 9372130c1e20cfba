"""Which parameters train at which rate, and how the rates change over a run."""

from typing import Any

import torch
from torch import nn
from transformers import get_scheduler

from bitfold.config.methods import PARTS_LR, SCALE_LR, TRAITS, trained_parts
from bitfold.config.params import TrainParams
from bitfold.layers.latent import LatentWeight
from bitfold.methods.table import Prepared
from bitfold.models.structure import part_parameters

SCALE_NAMES = ("scales.learned", "_quantizer.log_gain")


def parameter_groups(prepared: Prepared) -> list[dict[str, Any]]:
    """AdamW groups. Decay spares vectors, which are biases and norms."""
    train = prepared.setup.train
    traits = TRAITS[train.method]
    parts = {p for part in trained_parts(train) for p in part_parameters(prepared.model, part)}
    named = prepared.parameters()
    scales = {p for name, p in named.items() if name.endswith(SCALE_NAMES)}

    own_lr = train.lr or traits.lr * _unit(prepared.model)
    only_scales = all(p in scales or p in parts for p in named.values())
    scale_lr = train.scale_lr or SCALE_LR[train.scales]
    if only_scales and not train.scale_lr and (train.lr or train.scales == "log"):
        scale_lr = own_lr
    parts_lr = train.also_lr or (train.lr if traits.lr_fits_floats else None) or PARTS_LR

    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for parameter in named.values():
        if parameter in scales:
            key = scale_lr, train.scale_decay
        else:
            decay = train.weight_decay if parameter.ndim > 1 else 0.0
            key = parts_lr if parameter in parts else own_lr, decay
        groups.setdefault(key, []).append(parameter)
    return [{"params": ps, "lr": lr, "weight_decay": decay} for (lr, decay), ps in groups.items()]


def _unit(model: nn.Module) -> float:
    """Latent weights move by a share of a grid step, which differs tenfold between models."""
    latent = [module for module in model.modules() if isinstance(module, LatentWeight)]
    if not latent:
        return 1.0
    return float(torch.stack([module.scales.start.abs().mean() for module in latent]).mean())


def rate_factors(train: TrainParams, steps: int) -> list[float]:
    """Each step's multiple of the peak rate."""
    warmup = round(train.warmup * steps)
    name = "constant_with_warmup" if train.schedule == "constant" else train.schedule
    # transformers' schedules start and end on a rate of 0, so run two steps over and drop those.
    stand_in = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    shape = get_scheduler(name, stand_in, max(warmup, 1), steps + 1).lr_lambdas[0]
    floor = train.final_lr_fraction
    return [
        shape(step) if step < warmup else floor + (1 - floor) * shape(step)
        for step in range(1, steps + 1)
    ]
