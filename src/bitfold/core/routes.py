"""Which experts the calibration tokens reach, and more tokens for those that get few."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bitfold.models.experts import chosen_in, expert_modules
from bitfold.models.graph import Model
from bitfold.models.stream import BlockStream, Carried
from bitfold.store import Add, Store

Routes = dict[str, list[int]]  # for each module of experts, the tokens that each expert gets


def count_routes(model: Model, stream: BlockStream, store: Store) -> Routes:
    def step(position: int, inputs: Sequence[Carried], add: Add) -> Routes:
        counts: dict[str, Tensor] = {}

        def count(name: str, module: Any, args: Any, kwargs: dict[str, Tensor]) -> None:
            chosen, experts = chosen_in(module, args, kwargs), len(module.extra_tokens)
            counts[name] = chosen.flatten().bincount(minlength=experts)[:experts] + counts.get(
                name, 0
            )

        with ExitStack() as hooks:
            for name, module in modules.items():
                hook = partial(count, name)
                hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            for outputs in stream.advance(position, inputs):
                add(outputs)
        return {name: tokens.tolist() for name, tokens in counts.items()}

    modules, positions = expert_modules(model), range(len(stream.block_groups))
    with stream:
        read = store.scan(
            "Routing", positions, step, stream.start, stream.device, stream.can_hold(2)
        )
    return dict(sorted(item for position in positions for item in read(position).items()))


@contextmanager
def with_minimum_tokens(model: Model, routes: Routes, batches: int) -> Iterator[dict[str, float]]:
    """Also calibrate a rare expert on other tokens, so that its Hessian can be inverted.

    Each expert sees at least as many tokens as its rows are long. The extra ones are taken evenly
    from all tokens. Yields, for each expert, the share of its tokens that were routed to it.
    """
    modules, shares = expert_modules(model), dict[str, float]()
    for name, tokens in routes.items():
        counts, first = torch.tensor(tokens), getattr(modules[name], "0").down_proj
        lacking = (max(first.in_features, first.out_features) - counts).clamp(min=0)
        extra = torch.div(lacking + batches - 1, batches, rounding_mode="floor")
        modules[name].extra_tokens = extra.tolist()
        routed = ((counts + 1) / (counts + 1 + extra * batches)).tolist()
        shares |= {f"{name}.{expert}": share for expert, share in enumerate(routed)}
    try:
        yield shares
    finally:
        for name, tokens in routes.items():
            modules[name].extra_tokens = [0] * len(tokens)
