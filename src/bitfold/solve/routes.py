"""Which experts the calibration tokens reach, and more tokens for those that get few."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bitfold.console import progress
from bitfold.models.experts import chosen_in, expert_modules
from bitfold.models.graph import Model
from bitfold.models.stream import BlockStream

Routes = Mapping[str, Tensor]  # for each module of experts, the tokens that each expert gets


def count_routes(model: Model, stream: BlockStream) -> dict[str, Tensor]:
    counts, given = dict[str, Tensor](), dict[str, Sequence[Any]]()

    def count(name: str, module: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        chosen, experts = chosen_in(module, args, kwargs), len(module.extra_tokens)
        found = chosen.flatten().bincount(minlength=experts)[:experts].cpu()
        counts[name] = found + counts.get(name, 0)

    with ExitStack() as hooks:
        for name, module in expert_modules(model).items():
            hook = partial(count, name)
            hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        for position in progress(range(len(stream.spans)), "Routing", "block"):
            given = stream.advance(position, given)
    return counts


@contextmanager
def topped_up(model: Model, routes: Routes, batches: int) -> Iterator[dict[str, float]]:
    """Let each expert see as many tokens as its rows are long, so that its H has full rank.

    The rest are taken evenly from all tokens, which shrinks a rare expert's H towards theirs.
    Yields, by expert, the share of its tokens that are its own.
    """
    modules, shares = expert_modules(model), dict[str, float]()
    for name, counts in routes.items():
        first = getattr(modules[name], "0").down_proj
        lacking = (max(first.in_features, first.out_features) - counts).clamp(min=0)
        extra = torch.div(lacking + batches - 1, batches, rounding_mode="floor")
        modules[name].extra_tokens = extra.tolist()
        own = ((counts + 1) / (counts + 1 + extra * batches)).tolist()
        shares |= {f"{name}.{expert}": share for expert, share in enumerate(own)}
    try:
        yield shares
    finally:
        for name, counts in routes.items():
            modules[name].extra_tokens = [0] * len(counts)
