"""The export stage."""

from pathlib import Path

from bitfold.config.jobs import ExportJob
from bitfold.config.reading import flatten
from bitfold.export.card import model_card
from bitfold.files import ARTIFACTS, Metrics, write_text
from bitfold.report.summary import read_metrics, summary

BEFORE_PTQ = "This adapter is the trained state before quantization, which was not measured."


def run(job: ExportJob, folder: Path) -> Metrics:
    if not job.formats:
        write_text(folder / "README.md", "export.formats is empty.\n")
        return {}

    from bitfold.export.formats import export
    from bitfold.models.checkpoint import Changes
    from bitfold.models.loading import load_tokenizer
    from bitfold.models.opening import open_model
    from bitfold.models.whole import Finished

    changes = Changes.read(ARTIFACTS / "ptq")
    model = changes.apply(open_model(job.model))
    finished = Finished(job.model, model, changes, load_tokenizer(job.model))
    measured = read_metrics("baseline", "calibrate", "ptq", "perplexity", "lm_eval", "answers")
    records = {
        key: value
        for key, value in flatten(measured).items()
        if (".protocol." in key or "sample_sha256" in key) and not key.startswith("baseline")
    }
    metrics = {}
    for name in job.formats:
        key = name.replace("-", "_")
        metrics[key], widening = export(finished, name, folder / name)
        unmeasured = name == "peft" and job.quantized
        remarks = [f"{widening}."] * bool(widening.layers) + [BEFORE_PTQ] * unmeasured
        figures = None if unmeasured else summary(measured | {"export": {key: metrics[key]}})
        seq2seq = model.config.is_encoder_decoder
        card = model_card(name, job.model, seq2seq, job.params, remarks, figures, job.data, records)
        write_text(folder / name / "README.md", card)
    return metrics
