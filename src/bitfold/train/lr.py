"""Each parameter's learning rate, and how the learning rates change over a run.

docs/methods.md states the rule.
"""

import math
from statistics import mean, median
from typing import Any

import torch
from torch import nn
from torch.func import functional_call

from bitfold.config.methods import LINEAR_SCALE_LR, LOG_SCALE_LR, LR_QAT_TUNING_LR, PARTS_LR
from bitfold.config.params import TrainParams
from bitfold.formats.scheme import Scheme
from bitfold.layers.rounded import RoundedWeight
from bitfold.methods.prepared import Prepared
from bitfold.models.activations import static_quantizers
from bitfold.models.graph import Model, norms, part_parameters, trace_calls

Rates = dict[str, tuple[float, float]]  # the peak learning rate and weight decay, by parameter


@torch.no_grad()
def choose_rates(prepared: Prepared) -> Rates:
    """Return each trained parameter's learning rate and decay. Call this before sharding."""
    train, model = prepared.setup.train, prepared.model
    traits = train.traits
    trained = prepared.parameters()
    guided = prepared.setup.calibration.solver == "guided"
    rounded = [module for module in model.modules() if isinstance(module, RoundedWeight)]
    coarseness = {module: _coarseness(_levels(module.scheme), guided) for module in rounded}
    lr: dict[nn.Parameter, float] = {}

    # Scales. If the method trains nothing else of a matrix, `train.lr` applies to them.
    scale_lr = train.scale_lr or (None if traits.trains else train.lr)
    shares = []  # how far each layer's scales move in a step, as a share of their size
    for module in rounded:
        if module.scales.mode == "linear":
            lr[module.scales.learned] = scale_lr or LINEAR_SCALE_LR
            shares.append(lr[module.scales.learned] / float(module.scales.learned.median()))
        else:
            shares.append(scale_lr or LOG_SCALE_LR * coarseness[module])
            lr |= dict.fromkeys(module.scales.parameters(), shares[-1])
    lr |= {q.log_gain: scale_lr or LOG_SCALE_LR for q in static_quantizers(model).values()}
    scales = set(lr)

    # What `also` trains. A learning rate in grid steps does not suit it, so norms follow scales.
    in_steps = traits.lr_unit == "step"
    parts = [p for part in train.parts for p in part_parameters(model, part)]
    lr |= dict.fromkeys(parts, train.also_lr or (None if in_steps else train.lr) or PARTS_LR)
    if in_steps and "norms" in train.parts and not train.also_lr:
        sizes = _norm_sizes(model)
        usual = median(sizes.values()) if sizes else 0.0
        lr |= {p: median(shares) * min(size, usual) for p, size in sizes.items() if size}

    # What the method itself trains.
    method_parameters = [p for p in trained.values() if p not in lr]
    unit = dict.fromkeys(method_parameters, 1.0)
    if traits.lr_unit == "magnitude":  # which differs tenfold between models
        magnitude = mean(float(p.abs().mean()) for p in method_parameters if p.ndim > 1)
        unit = dict.fromkeys(method_parameters, magnitude)
    elif in_steps and not guided:
        unit |= {p: max(coarseness[module], 1.0) for module in rounded for p in module.parameters()}
    stated = train.lr or (LR_QAT_TUNING_LR if train.method == "lr_qat" and train.tunes else None)
    lr |= {p: stated or traits.lr * unit[p] for p in method_parameters}

    def decay(parameter: nn.Parameter) -> float:
        if parameter in scales:
            return train.scale_decay
        return train.weight_decay if parameter.ndim > 1 else 0.0

    return {name: (lr[parameter], decay(parameter)) for name, parameter in trained.items()}


def _levels(scheme: Scheme) -> int:
    """Return how many levels a weight can take. A codebook leaves it about half of its codes."""
    return scheme.levels // 2 if scheme.has_codebook else scheme.levels


def _coarseness(levels: int, guided: bool) -> float:
    """Return the factor on the default learning rates, which are for 16 levels.

    A coarser grid has more error to undo. A guided start is so near its best that the usual
    learning rates add noise, most of all on a fine grid.
    """
    return 16 / levels * (min(0.5, 4 / levels) if guided else 1.0)


def _norm_sizes(model: Model) -> dict[nn.Parameter, float]:
    """Return the median magnitude of each norm parameter. Gemma's gains count as 1 + weight."""
    modules = norms(model)
    sizes = {}
    for name, (args, kwargs) in trace_calls(model, modules)[0].items():
        norm = modules[name]
        parameters = dict(norm.named_parameters(recurse=False))
        zeros = {key: torch.zeros_like(parameter) for key, parameter in parameters.items()}
        adds_one = "weight" in parameters and functional_call(norm, zeros, args, kwargs).any()
        for key, parameter in parameters.items():
            size = parameter + 1 if adds_one and key == "weight" else parameter
            sizes[parameter] = float(size.abs().median())
    return sizes


def parameter_groups(prepared: Prepared, rates: Rates) -> list[dict[str, Any]]:
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in prepared.parameters().items():
        groups.setdefault(rates[name], []).append(parameter)
    return [{"params": ps, "lr": lr, "weight_decay": decay} for (lr, decay), ps in groups.items()]


def rate_factors(train: TrainParams, steps: int) -> list[float]:
    """Return each step's multiple of the peak learning rate.

    The schedule's ends lie at step 0 and just after the last step, so no step has a factor of 0.
    """
    warmup = round(train.warmup * steps) if train.warmup_steps is None else train.warmup_steps
    peak = max(warmup, 1)

    def factor(step: int) -> float:
        if step < peak:
            return step / peak
        done = (step - peak) / (steps + 1 - peak)
        shapes = {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1}
        return train.final_lr_fraction + (1 - train.final_lr_fraction) * shapes[train.schedule]

    return [factor(step) for step in range(1, steps + 1)]
