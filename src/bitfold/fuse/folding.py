"""Rebuilding a trained model, fusing it, and checking the result against the run itself."""

from pathlib import Path

from bitfold.config.jobs import ModelRef
from bitfold.config.params import TrainParams
from bitfold.errors import BitfoldError, some
from bitfold.files import Metrics
from bitfold.methods.setup import Setup
from bitfold.methods.table import prepare
from bitfold.methods.trained import load_trained
from bitfold.models.calibration import Calibration
from bitfold.models.loading import best_device
from bitfold.models.manifest import link_to, read_manifest
from bitfold.models.opening import open_model
from bitfold.models.structure import logit_error, sample_logits

CALIBRATION = "calibrate"


def fuse_trained(ref: ModelRef, train: TrainParams, trained: Path, folder: Path) -> Metrics:
    manifest = read_manifest(trained)
    calibrated = trained.parent / CALIBRATION
    if manifest.parent != link_to(calibrated):
        raise BitfoldError(f"{trained} was trained from another {calibrated}. Run `dvc repro`.")
    setup = Setup(train, manifest.targets, Calibration.read(calibrated), manifest.activations)
    prepared = prepare(open_model(ref), setup)
    trained_logits = load_trained(prepared, trained)
    changes = prepared.fuse()
    equalization = setup.calibration.equalization
    del prepared, setup

    if moved := [n for n, e in manifest.layers.items() if changes.layers[n].digest() != e.digest]:
        raise BitfoldError(f"fusing gave other codes than training's for {some(moved)}")
    fused = changes.apply(open_model(ref), note_errors=equalization).to(best_device())
    error = logit_error(
        sample_logits(fused), trained_logits, "the fused model", changes.activations is not None
    )
    changes.write(folder, ref)
    return {"max_logit_error": error, "layers": len(manifest.targets)}
