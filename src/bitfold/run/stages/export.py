"""The export stage."""

import math

from bitfold.config.jobs import ExportJob
from bitfold.config.reading import flatten
from bitfold.errors import BitfoldError
from bitfold.files import Metrics, write_text
from bitfold.report.summary import summary
from bitfold.run.workspace import Workspace

BEFORE_PTQ = "This adapter is the trained state before quantization, which was not measured."
MEASURED = ("baseline", "calibrate", "ptq", "perplexity", "lm_eval", "answers")


def run(job: ExportJob, workspace: Workspace) -> Metrics:
    folder = workspace.output
    if not job.formats:
        write_text(folder / "README.md", "export.formats is empty.\n")
        return {}

    from bitfold.checkpoint.changes import Changes
    from bitfold.checkpoint.standalone import Standalone
    from bitfold.export.base import ExportInput
    from bitfold.export.card import model_card
    from bitfold.export.exporters import export
    from bitfold.models.hub import load_tokenizer, model_folder
    from bitfold.models.load import open_model

    changes = Changes.read(workspace.folder("ptq"))
    model = changes.apply(open_model(job.model, workspace.models))
    final = Standalone(
        job.model, model, changes, load_tokenizer(job.model), model_folder(job.model)
    )
    given = ExportInput(final, job.layout, workspace.folder("train"), workspace.folder("fuse"))
    measured = workspace.read_metrics(*MEASURED)
    records = {
        key: value
        for key, value in flatten(measured).items()
        if (".protocol." in key or "sample_sha256" in key) and not key.startswith("baseline")
    }
    metrics = {}
    for name in job.formats:
        key = name.replace("-", "_")
        metrics[key], widening = export(given, name, folder / name)
        if name == job.formats[0] and metrics[key]["bytes"] > (job.most_bytes or math.inf):
            raise BitfoldError(
                f"{name} came to {metrics[key]['bytes']:,} bytes, which is more than quant.max_mb"
            )
        unmeasured = name == "peft" and job.quantized
        remarks = [f"{widening}."] * bool(widening.layers) + [BEFORE_PTQ] * unmeasured
        figures = None if unmeasured else summary(measured | {"export": {key: metrics[key]}})
        seq2seq = job.layout.seq2seq
        card = model_card(name, job.model, seq2seq, job.params, remarks, figures, job.data, records)
        write_text(folder / name / "README.md", card)
    return metrics
