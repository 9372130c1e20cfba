"""Assembling one training run from its job."""

import shutil
import statistics
from itertools import chain
from pathlib import Path

import torch
from accelerate import Accelerator

from bitfold.config.jobs import TrainJob
from bitfold.config.methods import TRAITS
from bitfold.config.params import TrainParams
from bitfold.console import notice
from bitfold.data.store import TOKENS, Rows
from bitfold.errors import BitfoldError
from bitfold.files import ARTIFACTS, Metrics, hash_large_file, hash_values, whole_folder
from bitfold.methods.setup import Setup
from bitfold.methods.table import Prepared, prepare
from bitfold.methods.trained import load_trained, write_trained
from bitfold.models.calibration import Calibration
from bitfold.models.loading import best_device, load_model, source_dtype
from bitfold.models.manifest import link_to
from bitfold.models.structure import part_parameters
from bitfold.train.loop import Figures, History, Loop
from bitfold.train.objective import Objective, Selection, Teacher
from bitfold.train.rates import parameter_groups
from bitfold.train.resume import resume_folder
from bitfold.train.rules import hessian_trace
from bitfold.train.schedule import Schedule
from bitfold.train.selection import make_scorer
from bitfold.train.tracking import Tracker
from bitfold.train.updater import Updater

CALIBRATED = ARTIFACTS / "calibrate"


def train_model(job: TrainJob, folder: Path) -> tuple[Metrics, History]:
    train, accelerator = job.train, _accelerator(job.train)
    rows = Rows(TOKENS / "train.arrow")
    schedule = Schedule(rows, train, job.seed)
    held_out = _validation_batches(train)
    score = make_scorer(job)

    model = load_model(job.model)
    teacher = None
    distils = TRAITS[train.method].rounds and rows.is_text
    if train.loss == "distill" or (train.loss == "auto" and distils):
        needed = chain(chain.from_iterable(schedule.from_step(0)), held_out)
        teacher = Teacher(model, needed, train.teacher, accelerator)
    torch.manual_seed(job.seed)
    prepared = prepare(
        model, Setup(train, job.targets, Calibration.read(CALIBRATED), job.activations)
    )
    if job.earlier:
        load_trained(prepared, Path(job.earlier.state))
    model.to(accelerator.device)
    if train.gradient_checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": False})
    objective = Objective(model, accelerator, teacher)
    updater = Updater(
        parameter_groups(prepared), train, _stored_narrow(prepared, job), accelerator.scaler
    )

    def validate() -> Figures:
        figures = {"loss": objective.mean(held_out)}
        return figures | {"score": score(model)} if score else figures

    calibration = link_to(CALIBRATED)
    data = [hash_large_file(path) for path in sorted(TOKENS.glob("*.*"))]
    key = hash_values(job.model_dump(), calibration.sha256, data, accelerator.mixed_precision)[:24]
    with resume_folder(key) as scratch:

        def end_epoch(epoch: int) -> None:
            if train.keep_epochs:
                with whole_folder(scratch / f"epoch-{epoch}") as draft:
                    write_trained(prepared, draft, job.model, calibration)

        if train.tensorboard:
            accelerator.init_trackers(f"{train.method}-{key[:8]}")
        tracker = Tracker(accelerator, prepared)
        history = Loop(
            prepared, objective, updater, schedule, validate, end_epoch, tracker, job.seed, scratch
        ).run()
        accelerator.end_training()
        metrics = _metrics(prepared, history, "distill" if teacher else "ce")
        if train.hessian_draws:
            metrics["hessian_trace"] = _flatness(prepared, objective, held_out, job.seed)
        write_trained(prepared, folder, job.model, calibration)
        for kept in scratch.glob("epoch-*"):
            shutil.copytree(kept, folder / kept.name)
    return metrics, history


def _accelerator(train: TrainParams) -> Accelerator:
    on_gpu = best_device().type == "cuda"
    precision = train.precision
    if precision == "auto":
        precision = "bfloat16" if on_gpu and torch.cuda.is_bf16_supported(False) else "float32"
    if precision == "float16" and not on_gpu:
        raise BitfoldError("train.precision: float16 needs a CUDA GPU; use auto or bfloat16")
    return Accelerator(
        cpu=not on_gpu,
        mixed_precision={"float32": "no", "bfloat16": "bf16", "float16": "fp16"}[precision],
        log_with="tensorboard" if train.tensorboard else None,
        project_dir=ARTIFACTS / "tensorboard",
    )


def _validation_batches(train: TrainParams) -> list[Selection]:
    rows = Rows(TOKENS / "validation.arrow")
    count = min(train.validation_rows or len(rows), len(rows))
    by_length = rows.lengths()[:count].argsort(kind="stable").tolist()
    size = 2 * train.batch_size  # Without gradients there is room.
    return [Selection(rows, by_length[at : at + size]) for at in range(0, count, size)]


def _stored_narrow(prepared: Prepared, job: TrainJob) -> dict[torch.Tensor, torch.dtype]:
    dtype = source_dtype(job.model)
    large = [p for part in ("head", "embeddings") for p in part_parameters(prepared.model, part)]
    return {p: dtype for p in large if p.requires_grad and p.ndim > 1 and dtype != p.dtype}


def _flatness(prepared: Prepared, objective: Objective, rows: list[Selection], seed: int) -> float:
    scaler = objective.accelerator.scaler
    trace = hessian_trace(
        lambda weight: objective.mean(rows, weight),
        list(prepared.parameters().values()),
        prepared.setup.train.hessian_draws,
        torch.Generator(objective.accelerator.device).manual_seed(seed),
    )
    return trace / (scaler.get_scale() if scaler else 1.0)


def _metrics(prepared: Prepared, history: History, objective: str) -> Metrics:
    if history.step and not history.best_step:
        notice("no step did better on validation than the start, so the start is kept")
    first, best = history.validations[0], history.validations[history.best_step]
    metrics: Metrics = {
        "steps": history.step,
        "tokens": history.tokens,
        "trainable_parameters": sum(p.numel() for p in prepared.parameters().values()),
        "objective": objective,
        "best_step": history.best_step,
        **best,
        **{f"initial_{name}": value for name, value in first.items()},
    }
    if history.skipped_steps:
        metrics["skipped_steps"] = history.skipped_steps
    if history.step:
        metrics["timing"] = {
            "step_seconds": statistics.median(history.step_seconds),
            "tokens_per_second": history.tokens / sum(history.step_seconds),
        }
        if torch.cuda.is_available():
            metrics["timing"]["peak_gpu_memory_bytes"] = torch.cuda.max_memory_allocated()
    return metrics
