"""TensorBoard, through accelerate's trackers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from bitfold.layers.linear import Linear
from bitfold.layers.rounded import Scales
from bitfold.methods.prepared import Prepared


class Tracker:
    """Logs to TensorBoard. It does nothing unless the accelerator has a tracker."""

    def __init__(self, accelerator: Accelerator, prepared: Prepared) -> None:
        self._accelerator, self._prepared = accelerator, prepared

    def log(self, values: dict[str, float], step: int) -> None:
        self._accelerator.log(values, step)

    def _histogram(self, tag: str, values: Tensor, step: int) -> None:
        if self._accelerator.is_main_process:
            writer: Any = self._accelerator.get_tracker("tensorboard", unwrap=True)
            writer.add_histogram(tag, values.detach().float(), step)

    @contextmanager
    def histograms(self, step: int) -> Iterator[None]:
        """Record weights and scales now, and each layer's first input within the `with` block."""
        model = self._prepared.model
        wanted = self._prepared.setup.train.histograms
        with torch.no_grad():
            for name, module in model.named_modules():
                if "weights" in wanted and isinstance(module, Linear):
                    matrix = module.matrix.build(*module.matrix.factors())
                    self._histogram(f"weights/{name}", matrix, step)
                if "scales" in wanted and isinstance(module, Scales):
                    self._histogram(f"scales/{name}", module(), step)
        if "weights" in wanted:
            for name, parameter in self._prepared.parameters().items():
                if name.endswith(".weight"):
                    self._histogram(f"weights/{name}", parameter, step)

        unseen = set(self._prepared.setup.targets if "activations" in wanted else ())

        def record(name: str, _: Any, args: tuple[Tensor, ...]) -> None:
            if name in unseen:
                unseen.remove(name)
                self._histogram(f"activations/{name}", args[0], step)

        with ExitStack() as hooks:
            for name in unseen:
                layer = model.get_submodule(name)
                hooks.enter_context(layer.register_forward_pre_hook(partial(record, name)))
            yield
