"""The fuse stage: rebuild the trained model, fold it, and check the result against the run."""

from bitfold.checkpoint.manifest import Manifest, link_to, read_manifest, write_manifest
from bitfold.config.jobs import ModelJob
from bitfold.errors import BitfoldError
from bitfold.files import Metrics
from bitfold.run.workspace import Workspace


def run(job: ModelJob, workspace: Workspace) -> Metrics:
    trained, calibrated = workspace.folder("train"), workspace.folder("calibrate")
    manifest = read_manifest(trained)
    if manifest.train is None:
        write_manifest(workspace.output, Manifest(kind="model", model=job.model))
        return {"max_logit_error": 0.0, "layers": 0}
    if manifest.parent != link_to(calibrated):
        raise BitfoldError(
            f"{trained} was trained from another {calibrated}. Run {workspace.rerun}."
        )

    from bitfold.checkpoint.calibration import Calibration
    from bitfold.devices import best_device
    from bitfold.methods.prepared import prepare
    from bitfold.methods.setup import Setup
    from bitfold.methods.trained import fuse_trained, moved_share
    from bitfold.models.activations import evidence
    from bitfold.models.graph import logit_error
    from bitfold.models.load import open_model

    setup = Setup(
        manifest.train, manifest.targets, Calibration.read(calibrated), manifest.activations
    )
    changes, expected = fuse_trained(
        prepare(open_model(job.model, workspace.models), setup, to_fuse=True), trained
    )
    model = open_model(job.model, workspace.models)
    metrics: Metrics = {"layers": len(manifest.targets)}
    if manifest.train.moves_codes:
        metrics["codes_moved"] = moved_share(setup, changes, model)
    equalization = setup.calibration.equalization
    del setup  # and with it the starts, which are a byte a weight
    changes.measure_errors(model, equalization)
    found = evidence(changes.apply(model).to(best_device()))
    error = logit_error(found.pop("logits"), expected.pop("logits"), "the fused model")
    if found.keys() != expected.keys() or not all(found[key].equal(expected[key]) for key in found):
        raise BitfoldError(
            "the fused model rounds its activations in another way than training did"
        )
    changes.write(workspace.output, job.model)
    return {"max_logit_error": error, **metrics}
