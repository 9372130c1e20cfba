"""Which parameters train at which rate, and how the rates change over a run."""

import statistics
from typing import Any

import torch
from torch import nn
from transformers import get_scheduler

from bitfold.config.methods import LINEAR_SCALE_LR, LOG_SCALE_LR, PARTS_LR, TRAITS, trained_parts
from bitfold.config.params import TrainParams
from bitfold.layers.latent import LatentWeight
from bitfold.layers.rounded import RoundedWeight
from bitfold.layers.sharding import whole
from bitfold.methods.table import Prepared
from bitfold.models.structure import part_parameters

SCALE_NAMES = ("scales.learned", "_quantizer.log_gain")


def parameter_groups(prepared: Prepared) -> list[dict[str, Any]]:
    """AdamW groups. Decay spares vectors, which are biases and norms."""
    train, model = prepared.setup.train, prepared.model
    traits = TRAITS[train.method]
    parts = {p for part in trained_parts(train) for p in part_parameters(model, part)}
    named = prepared.parameters()
    scales = {p for name, p in named.items() if name.endswith(SCALE_NAMES)}
    coarseness = {
        parameter: _coarseness(module.scheme.levels, prepared.equalized)
        for module in model.modules()
        if isinstance(module, RoundedWeight)
        for parameter in module.parameters()
    }
    only_scales = all(p in scales or p in parts for p in named.values())
    scale_lr = train.scale_lr or (train.lr if only_scales else None)
    parts_lr = train.also_lr or (train.lr if traits.lr_fits_floats else None) or PARTS_LR
    own_default = traits.lr * _unit(model)

    given = train.also_lr or train.method != "scales"
    norm_rates = {} if given else _norm_rates(model, statistics.median(coarseness.values()))

    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in named.items():
        factor = coarseness.get(parameter, 1.0)
        decay = train.weight_decay if parameter.ndim > 1 else 0.0
        if parameter in scales:
            linear = train.scales == "linear" and name.endswith(SCALE_NAMES[0])
            default = LINEAR_SCALE_LR if linear else LOG_SCALE_LR * factor
            key = scale_lr or default, train.scale_decay
        elif parameter in parts:
            key = norm_rates.get(parameter, parts_lr), decay
        else:
            in_steps = 1.0 if traits.lr_fits_floats else max(factor, 1.0)
            key = train.lr or own_default * in_steps, decay
        groups.setdefault(key, []).append(parameter)
    return [{"params": ps, "lr": lr, "weight_decay": decay} for (lr, decay), ps in groups.items()]


def _coarseness(levels: int, guided: bool) -> float:
    """The default rates are for 16 levels. A coarser grid has more error to undo."""
    # On a fine grid a guided start is so near its best that the usual rates only add noise.
    return 16 / levels * (min(1.0, 4 / levels) if guided else 1.0)


def _norm_rates(model: nn.Module, coarseness: float) -> dict[nn.Parameter, float]:
    """A norm scales columns, so it moves by the share that scales do, however small it is."""
    trained = [p for p in part_parameters(model, "norms") if p.requires_grad]
    sizes = {p: float(whole(p.detach()).abs().median()) for p in trained}
    usual = statistics.median(sizes.values()) if sizes else 0.0
    return {p: LOG_SCALE_LR * coarseness * min(size, usual) for p, size in sizes.items() if size}


def _unit(model: nn.Module) -> float:
    """The mean magnitude of the latent weights, which differs tenfold between models."""
    latent = [m.latent.detach() for m in model.modules() if isinstance(m, LatentWeight)]
    return (
        float(torch.stack([whole(weight).abs().mean() for weight in latent]).mean())
        if latent
        else 1.0
    )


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
