"""The export stage."""

import math

from bitfold.checkpoint.manifest import read_manifest
from bitfold.config.jobs import ExportJob
from bitfold.errors import BitfoldError
from bitfold.export.table import exporter
from bitfold.files import Metrics, write_text
from bitfold.report.public import public_data, public_metrics, public_params
from bitfold.report.verdict import check_endings
from bitfold.run.workspace import Workspace

BEFORE_PTQ = "This adapter is the trained state before quantization, which was not measured."
MEASURED = ("tokenize", "baseline", "calibrate", "train", "ptq", "perplexity", "lm_eval", "answers")


def run(job: ExportJob, workspace: Workspace) -> Metrics:
    folder = workspace.output
    if not (formats := job.settings.formats):
        write_text(folder / "README.md", "export.formats is empty.\n")
        return {}

    if job.must_end:
        check_endings(workspace.read_metrics("baseline", "perplexity"))

    from bitfold.checkpoint.changes import Changes
    from bitfold.checkpoint.standalone import Standalone
    from bitfold.export.card import Origin, command, model_card
    from bitfold.export.checked import export
    from bitfold.export.exporter import ExportInput
    from bitfold.models.audit import carried_by
    from bitfold.models.hub import load_tokenizer, model_folder
    from bitfold.models.load import open_model

    changes = Changes.read(workspace.folder("ptq"))
    if job.layout.carried:
        changes.carried = carried_by(job.model)
    model = changes.apply(open_model(job.model, workspace.models))
    final = Standalone(
        job.model, model, changes, load_tokenizer(job.model), model_folder(job.model)
    )
    given = ExportInput(final, job.layout, job.settings, *map(workspace.folder, ("train", "fuse")))
    measured = public_metrics(workspace.read_metrics(*MEASURED), job.model)
    params = public_params(job.params, job.model)
    data = public_data(job.data)
    train = read_manifest(workspace.folder("train")).train
    tuned = bool(train and train.tunes and (train.start_from or measured["train"]["best_step"]))
    again = command(params, job.model.revision, formats)
    metrics = {}
    for name in formats:
        key = name.replace("-", "_")
        metrics[key], remarks = export(given, name, folder / name)
        if name == formats[0] and metrics[key]["bytes"] > (job.most_bytes or math.inf):
            raise BitfoldError(
                f"{name} came to {metrics[key]['bytes']:,} bytes, which is more than quant.max_mb"
            )
        figures: dict[str, Metrics] | None = measured | {"export": {key: metrics[key]}}
        if exporter(name).is_adapter and job.quantized:
            figures, remarks = None, [*remarks, BEFORE_PTQ]
        origin = Origin(params, tuned, again, figures, data)
        write_text(
            folder / name / "README.md", model_card(name, final, folder / name, remarks, origin)
        )
    return metrics
