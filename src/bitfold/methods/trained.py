"""A training run's checkpoint: the trained parameters, and evidence to check fusing against."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bitfold.checkpoint.changes import Changes
from bitfold.checkpoint.manifest import LayerEntry, Manifest, Parent, read_manifest
from bitfold.checkpoint.tensors import by_layer, load_named, read_tensors, under
from bitfold.config.jobs import ModelRef
from bitfold.errors import BitfoldError, some
from bitfold.layers.linear import Linear
from bitfold.layers.rounded import RoundedWeight
from bitfold.layers.sharding import gather
from bitfold.methods.prepared import Prepared
from bitfold.methods.setup import Setup
from bitfold.models.activations import evidence
from bitfold.models.graph import Model

EVIDENCE = "evidence"


@torch.no_grad()
def trained_checkpoint(
    prepared: Prepared,
    ref: ModelRef,
    calibration: Parent,
    run: Callable[[Callable[[], Any]], Any],
    writes: bool,
) -> tuple[Manifest, dict[str, Tensor]]:
    """Return the manifest and the tensors of the model's checkpoint.

    `run` makes a forward pass, during which even a sharded layer is whole. Every process helps to
    gather the tensors, and only one that `writes` keeps them.
    """
    rounded = {
        name: module
        for name, module in prepared.model.named_modules()
        if isinstance(module, Linear) and isinstance(module.matrix, RoundedWeight)
    }
    entries = {}

    def record(name: str, module: Any, *_: Any) -> None:
        weight = module.matrix.fuse()
        entries[name] = LayerEntry(scheme=weight.scheme, shape=weight.shape, digest=weight.digest())

    with ExitStack() as hooks:
        for name, module in rounded.items():
            hooks.enter_context(module.register_forward_pre_hook(partial(record, name)))
        outputs = run(partial(evidence, prepared.model.eval()))
    for name in rounded.keys() - entries.keys():  # An expert that no token reached.
        record(name, rounded[name])
    setup = prepared.setup
    manifest = Manifest(
        kind="training",
        model=ref,
        parent=calibration,
        layers={name: entries[name] for name in rounded},
        activations=setup.activations,
        train=setup.train,
        targets=setup.targets,
    )
    gathered = ((name, gather(p.detach())) for name, p in prepared.parameters().items())
    tensors = {name: tensor.cpu() for name, tensor in gathered if writes}
    return manifest, tensors | under(EVIDENCE, outputs)


def load_trained(prepared: Prepared, folder: Path) -> dict[str, Tensor]:
    """Restore the trained parameters, and return the evidence that the run ended with."""
    tensors = by_layer(read_tensors(folder, read_manifest(folder)))
    if strays := sorted(tensors[""].keys() - prepared.parameters().keys()):
        raise BitfoldError(f"{folder} trained {some(strays)}, which this run does not train")
    load_named(prepared.model, tensors[""])
    return tensors[EVIDENCE]


def fuse_trained(prepared: Prepared, folder: Path) -> tuple[Changes, dict[str, Tensor]]:
    """Return the fused weights of a checkpoint, and the evidence that they must reproduce."""
    expected = load_trained(prepared, folder)
    changes = prepared.fuse()
    entries = read_manifest(folder).layers.items()
    if moved := [name for name, entry in entries if changes.layers[name].digest() != entry.digest]:
        raise BitfoldError(f"fusing gave other codes than training's for {some(moved)}")
    return changes, expected


def moved_share(setup: Setup, changes: Changes, source: Model) -> float:
    """Return the share of the trained layers' codes that differ from their starting codes."""
    moved = count = 0
    for name in setup.targets:
        codes = changes.layers[name].codes()
        before = setup.calibration.starts[name].first_codes(source.get_submodule(name))
        moved += int((codes != before).sum())
        count += codes.numel()
    return moved / count
