"""AdamW, on the parameters themselves or on float32 copies of them."""

from typing import Any

import torch
from torch import Tensor

from bitfold.config.params import TrainParams
from bitfold.layers.sharding import as_part, gather, local


class Optimizer:
    """AdamW with gradient clipping and, for some parameters, a float32 master copy.

    A parameter gets a copy if the optimizer lives on the CPU, or if `stored` gives it a dtype of
    fewer bits. The model then computes with the copy rounded to that dtype, so that a trained
    embedding ships at its old size and is still exactly what was trained.
    """

    def __init__(
        self,
        groups: list[dict[str, Any]],
        train: TrainParams,
        stored: dict[Tensor, torch.dtype],
        scaler: Any = None,
    ) -> None:
        self._clip, self._stored, self._scaler = train.clip, stored, scaler
        self._copies = {
            p: p.detach().to("cpu" if train.offload_optimizer else p.device, copy=True)
            for group in groups
            for p in group["params"]
            if p in stored or (train.offload_optimizer and p.device.type != "cpu")
        }
        self._peak_lrs = [group["lr"] for group in groups]
        self._optimizer = torch.optim.AdamW(
            [{**g, "params": [self._copies.get(p, p) for p in g["params"]]} for g in groups],
            betas=(train.betas[0], train.betas[1]),
            eps=train.eps,
            fused=True,
        )
        self._updated = [p for group in self._optimizer.param_groups for p in group["params"]]

    def step(self, lr_factor: float) -> bool:
        """Update the parameters. Return False, and change none, if the gradient is not finite."""
        for parameter, copy in self._copies.items():
            copy.grad = None if parameter.grad is None else parameter.grad.to(copy.device)
            parameter.grad = None
        for group, peak in zip(self._optimizer.param_groups, self._peak_lrs, strict=True):
            group["lr"] = peak * lr_factor
        if self._scaler:
            self._scaler.unscale_(self._optimizer)
        norm = torch.nn.utils.clip_grad_norm_(self._updated, self._clip or float("inf"))
        finite = bool(gather(norm).isfinite())
        if finite:
            self._optimizer.step()
            self._publish()
        if self._scaler:
            self._scaler.update()
        self._optimizer.zero_grad()
        return finite

    def free(self) -> None:
        """Release AdamW's moments, once the last step is done."""
        self._optimizer.state.clear()

    def _publish(self) -> None:
        for parameter, copy in self._copies.items():
            parameter.detach().copy_(copy.to(self._stored.get(parameter, copy.dtype)))

    def state_dict(self) -> dict[str, Any]:
        """Return this process's part of the state, on the CPU."""
        moments = self._optimizer.state_dict()["state"]
        return {
            "values": [local(tensor.detach()).cpu() for tensor in self._updated],
            "moments": {i: {k: local(t).cpu() for k, t in m.items()} for i, m in moments.items()},
            "scaler": self._scaler.state_dict() if self._scaler else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for tensor, value in zip(self._updated, state["values"], strict=True):
            local(tensor.detach()).copy_(value)
        moments = {
            index: {k: as_part(t, self._updated[index]) if t.ndim else t for k, t in saved.items()}
            for index, saved in state["moments"].items()
        }
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": moments})
        if self._scaler:
            self._scaler.load_state_dict(state["scaler"])
        self._publish()
