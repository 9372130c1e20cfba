"""What llama-imatrix gathers for each layer: the sum of its squared inputs."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bitfold.models.graph import Model


@contextmanager
def summing_inputs(
    model: Model, layers: Iterable[str]
) -> Iterator[tuple[dict[str, Tensor], Counter[str]]]:
    """Yield the sums and their counts of tokens. An expert that none reaches has zeros."""
    sums = {name: torch.zeros(model.get_submodule(name).in_features) for name in layers}
    counts = Counter(dict.fromkeys(sums, 0))

    def add(name: str, _: Any, args: tuple[Tensor, ...]) -> None:
        rows = args[0].flatten(0, -2)
        sums[name] += rows.float().square().sum(0).cpu()
        counts[name] += len(rows)

    with ExitStack() as hooks:
        for name in sums:
            hook = partial(add, name)
            hooks.enter_context(model.get_submodule(name).register_forward_pre_hook(hook))
        yield sums, counts
