"""Gradient rules. Each leaves a step's gradient on the parameters and returns its loss."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from bitfold.config.params import TrainParams
from bitfold.layers.sharding import gather, own_part

# Replays the step's whole batch with the same dropout, adds `weight` times the gradient to the
# parameters, and returns the loss.
Replay = Callable[[float], float]
Rule = Callable[[Replay, list[Tensor], TrainParams, torch.Generator], float]

HESSIAN_STEP = 1e-3


@contextmanager
def shifted(parameters: list[Tensor], shifts: list[Tensor], factor: float) -> Iterator[None]:
    """Add `factor` times its shift to each parameter, and restore the parameters on exit."""
    # Subtracting the shift again would not give the same bits back.
    originals = [parameter.detach().clone() for parameter in parameters]
    for parameter, shift in zip(parameters, shifts, strict=True):
        parameter.detach().add_(shift, alpha=factor)
    try:
        yield
    finally:
        for parameter, original in zip(parameters, originals, strict=True):
            parameter.detach().copy_(original)


def _blank(parameter: Tensor) -> Tensor:
    """Return an empty tensor of the unsharded shape, so that sharding changes no random draw."""
    return torch.empty(parameter.shape, device=parameter.device)


def take_gradients(parameters: list[Tensor]) -> list[Tensor]:
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
    for parameter in parameters:
        parameter.grad = None
    return gradients


def plain(
    replay: Replay, parameters: list[Tensor], train: TrainParams, _: torch.Generator
) -> float:
    return replay(1.0)


def sam(replay: Replay, parameters: list[Tensor], train: TrainParams, _: torch.Generator) -> float:
    """Take the gradient at w + ρ·g/‖g‖: sharpness-aware minimization (Foret et al. 2021)."""
    loss = replay(1.0)
    ascent = take_gradients(parameters)
    sizes = [p.detach().abs() for p in parameters] if train.sam.variant == "adaptive" else None
    if sizes:
        torch._foreach_mul_(ascent, sizes)
    norm = float(gather(torch.nn.utils.get_total_norm(ascent))) + 1e-12
    if sizes:
        torch._foreach_mul_(ascent, sizes)
    factor = train.sam.rho / (1.0 if train.sam.variant == "unnormalized" else norm)
    with shifted(parameters, ascent, factor):
        replay(1.0)
    return loss


def nso(
    replay: Replay, parameters: list[Tensor], train: TrainParams, generator: torch.Generator
) -> float:
    """Take the gradient λ∇L(w) + (1 - λ)·mean ∇L(w + ε): noise stability optimization."""
    clean = train.nso.clean_weight
    signs = (1, -1) if train.nso.two_point else (1,)
    loss = clean * replay(clean) if clean else 0.0
    share = (1 - clean) / (train.nso.draws * len(signs))
    for _ in range(train.nso.draws):
        noise = [own_part(_blank(p).normal_(generator=generator), p) for p in parameters]
        for sign in signs:
            with shifted(parameters, noise, sign * train.nso.sigma):
                loss += share * replay(share)
    return loss


RULES: dict[str, Rule] = {"plain": plain, "sam": sam, "nso": nso}


def hessian_trace(
    replay: Replay, parameters: list[Tensor], draws: int, generator: torch.Generator
) -> float:
    """Return Hutchinson's estimate of the trace of the loss's Hessian H.

    Rounding has no second derivative, so Hv is a central difference.
    """
    total = 0.0
    for _ in range(draws):
        probe = [
            own_part(_blank(p).bernoulli_(0.5, generator=generator) * 2 - 1, p) for p in parameters
        ]
        for sign in (1, -1):
            with shifted(parameters, probe, sign * HESSIAN_STEP):
                replay(sign)
        pairs = zip(take_gradients(parameters), probe, strict=True)
        total += sum(float(gather((difference * v).sum())) for difference, v in pairs) / (
            2 * HESSIAN_STEP
        )
    return total / draws
