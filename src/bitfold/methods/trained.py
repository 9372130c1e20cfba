"""The checkpoint of a training run: only what trained, and proof of what it gave."""

from pathlib import Path

from torch import Tensor

from bitfold.config.jobs import ModelRef
from bitfold.errors import BitfoldError, some
from bitfold.layers.linear import Linear
from bitfold.layers.rounded import RoundedWeight
from bitfold.methods.table import Prepared
from bitfold.models.checkpoint import by_layer, load_named, read_tensors, under, write_checkpoint
from bitfold.models.manifest import LayerEntry, Manifest, Parent, read_manifest
from bitfold.models.structure import sample_logits

EVIDENCE = "evidence"


def write_trained(prepared: Prepared, folder: Path, ref: ModelRef, calibration: Parent) -> None:
    entries = {}
    for name, module in prepared.model.named_modules():
        if isinstance(module, Linear) and isinstance(module.matrix, RoundedWeight):
            weight = module.matrix.fuse()
            entries[name] = LayerEntry(
                scheme=weight.grid.scheme, shape=weight.shape, digest=weight.digest()
            )
    setup = prepared.setup
    manifest = Manifest(
        kind="training",
        model=ref,
        parent=calibration,
        layers=entries,
        activations=setup.activations,
        train=setup.train,
        targets=setup.targets,
    )
    evidence = under(EVIDENCE, {"logits": sample_logits(prepared.model.eval())})
    write_checkpoint(folder, manifest, prepared.state() | evidence)


def load_trained(prepared: Prepared, folder: Path) -> Tensor:
    """Restore what trained, and return the logits that the run ended with."""
    tensors = by_layer(read_tensors(folder, read_manifest(folder)))
    if strays := sorted(tensors[""].keys() - prepared.parameters().keys()):
        raise BitfoldError(f"{folder} trained {some(strays)}, which this run does not train")
    load_named(prepared.model, tensors[""])
    return tensors[EVIDENCE]["logits"]
