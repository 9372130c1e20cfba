"""What the evaluation stages share. Each scores the final model as `baseline` does the original."""

from typing import Any

from bitfold.config.jobs import ModelRef
from bitfold.config.params import AnswersParams
from bitfold.data.store import TokenFiles
from bitfold.files import Metrics, read_json_lines, write_json_lines
from bitfold.models.hub import load_tokenizer
from bitfold.run.workspace import Workspace

# In the folder of the stage that writes them.
COMPLETIONS, SAMPLES, TASK_SCORES = "completions.jsonl", "samples.jsonl", "lm_eval.json"
STATES = "states"
TUNED = "tuned-"  # before the name of a file that is the tuned model's


def open_final(
    ref: ModelRef, workspace: Workspace, memory_gb: float | None = None, stage: str = "ptq"
) -> Any:
    """Return the model as a stage leaves it, on the device. After `fuse` it is the tuned one."""
    from bitfold.checkpoint.changes import Changes
    from bitfold.devices import best_device
    from bitfold.models.lazy import to_device
    from bitfold.models.load import open_model

    model = Changes.read(workspace.folder(stage)).apply(open_model(ref, workspace.models))
    return to_device(model, best_device(), memory_gb=memory_gb)


def read_questions(workspace: Workspace, limit: int | None = None) -> list[dict[str, Any]]:
    return read_json_lines(TokenFiles(workspace.folder("tokenize")).questions, limit)


def write_answers(
    model: Any, ref: ModelRef, settings: AnswersParams, workspace: Workspace, prefix: str = ""
) -> Metrics:
    from bitfold.evaluation.answers import answer_questions, protocol, summarize

    questions = read_questions(workspace, settings.limit)
    records = answer_questions(model, load_tokenizer(ref), questions, settings)
    write_json_lines(workspace.output / f"{prefix}{COMPLETIONS}", records)
    return summarize(records) | {"protocol": protocol(questions, settings)}


def write_samples(model: Any, ref: ModelRef, workspace: Workspace, prefix: str = "") -> None:
    """Write samples for the report, unless it has graded answers to show."""
    from bitfold.data.encoding import Encoder
    from bitfold.evaluation.samples import answer_samples

    files = TokenFiles(workspace.folder("tokenize"))
    encoder = Encoder(load_tokenizer(ref), ref.add_bos, model.config.is_encoder_decoder)
    samples = [] if read_questions(workspace, 1) else answer_samples(model, encoder, files)
    write_json_lines(workspace.output / f"{prefix}{SAMPLES}", samples)
