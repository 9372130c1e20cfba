"""Assembling one training run from its job."""

import shutil
import statistics
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import torch

from bitfold.config.cluster import Cluster
from bitfold.config.jobs import TrainJob
from bitfold.config.methods import TRAITS
from bitfold.config.params import TrainParams
from bitfold.console import notice
from bitfold.data.store import TOKENS, Rows
from bitfold.errors import BitfoldError
from bitfold.files import ARTIFACTS, Metrics, hash_values, whole_folder
from bitfold.layers.sharding import local_bytes
from bitfold.methods.setup import Setup
from bitfold.methods.table import Prepared, prepare
from bitfold.methods.trained import load_trained, trained_checkpoint
from bitfold.models.calibration import Calibration
from bitfold.models.checkpoint import write_checkpoint
from bitfold.models.loading import source_dtype
from bitfold.models.manifest import MANIFEST, Parent, link_to
from bitfold.models.opening import open_model
from bitfold.models.structure import part_parameters
from bitfold.resuming import resume_folder, run_key
from bitfold.train.loop import Figures, History, Loop
from bitfold.train.objective import Objective, Selection, Teacher
from bitfold.train.rates import parameter_groups
from bitfold.train.rules import hessian_trace
from bitfold.train.schedule import Schedule
from bitfold.train.selection import make_scorer
from bitfold.train.team import Team
from bitfold.train.tracking import Tracker
from bitfold.train.updater import Updater

CALIBRATED = ARTIFACTS / "calibrate"


def train_model(job: TrainJob, cluster: Cluster, folder: Path) -> Metrics:
    team, calibration = Team(job.train, cluster), link_to(CALIBRATED)
    key = run_key(job, CALIBRATED / MANIFEST, *sorted(TOKENS.glob("*.*")))
    key = hash_values(key, team.accelerator.mixed_precision)[:24]
    if len(set(team.gather(key))) > 1:
        raise BitfoldError(
            "the machines differ in parameters, code, data or calibration. Run "
            "`dvc repro calibrate` on one, and share it with `dvc push` and `dvc pull`."
        )
    with resume_folder(key) if team.writes else nullcontext() as scratch:
        if job.train.tensorboard:
            team.accelerator.init_trackers(f"{job.train.method}-{key[:8]}")
        metrics = _train(job, team, calibration, scratch, folder)
        team.finish()
    return metrics


def _train(
    job: TrainJob, team: Team, calibration: Parent, scratch: Path | None, folder: Path
) -> Metrics:
    """Only a process that writes has a scratch folder."""
    train = job.train
    rows, held_out = Rows(TOKENS / "train.arrow"), _validation_batches(train)
    schedule, score = Schedule(rows, train, job.seed), make_scorer(job)

    teacher = None
    distils = TRAITS[train.method].rounds and rows.is_text
    if train.loss == "distill" or (train.loss == "auto" and distils):
        needed = chain(chain.from_iterable(schedule.from_step(0)), held_out)
        teacher = Teacher(open_model(job.model), needed, train.teacher, team)
    prepared = _prepare(job, team)
    if teacher and not job.sharded:
        teacher.share_head(prepared.model)
    objective = Objective(prepared.model, team, teacher)
    narrow, scaler = _stored_narrow(prepared, job), team.accelerator.scaler
    updater = Updater(parameter_groups(prepared), train, narrow, scaler)

    @torch.no_grad()
    def validate() -> Figures:
        figures = {"loss": objective.mean(held_out)}
        if score:  # Every process scores all items, and one result counts.
            figures["score"] = team.from_first(team.run(partial(score, prepared.model)))
        return figures

    def write(target: Path) -> None:
        manifest, tensors = trained_checkpoint(prepared, job.model, calibration, team.run)
        if team.writes:
            write_checkpoint(target, manifest, tensors)

    def end_epoch(epoch: int) -> None:
        if train.keep_epochs:
            with whole_folder(scratch / f"epoch-{epoch}") if scratch else nullcontext(folder) as to:
                write(to)

    tracker = Tracker(team.accelerator, prepared)
    history = Loop(
        prepared, objective, updater, schedule, validate, end_epoch, tracker, job.seed, scratch
    ).run()
    metrics = _metrics(prepared, history, "distill" if teacher else "ce")
    if train.hessian_draws:
        metrics["hessian_trace"] = _flatness(prepared, objective, held_out, job.seed)
    write(folder)
    for kept in scratch.glob("epoch-*") if scratch else ():
        shutil.copytree(kept, folder / kept.name)
    return metrics


def _prepare(job: TrainJob, team: Team) -> Prepared:
    model = open_model(job.model)
    torch.manual_seed(job.seed)
    setup = Setup(job.train, job.targets, Calibration.read(CALIBRATED), job.activations)
    prepared = prepare(model, setup)
    if job.earlier:
        load_trained(prepared, Path(job.earlier.state))
    if job.train.gradient_checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": False})
    team.adopt(model)
    # The model has all that it needs of the calibration, which would otherwise stay in memory.
    return replace(prepared, setup=replace(setup, calibration=Calibration()))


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
    scaler = objective.team.accelerator.scaler
    trace = hessian_trace(
        lambda weight: objective.mean(rows, weight),
        list(prepared.parameters().values()),
        prepared.setup.train.hessian_draws,
        torch.Generator(objective.team.accelerator.device).manual_seed(seed),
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
    validation = [(step, figures["loss"]) for step, figures in history.validations.items()]
    metrics["curves"] = [list(enumerate(history.losses, 1)), validation]
    if history.skipped_steps:
        metrics["skipped_steps"] = history.skipped_steps
    if history.step:
        metrics["timing"] = {
            "step_seconds": statistics.median(history.step_seconds),
            "tokens_per_second": history.tokens / sum(history.step_seconds),
        }
        metrics["timing"]["model_bytes"] = sum(
            map(local_bytes, prepared.model.state_dict().values())
        )
        if torch.cuda.is_available():
            metrics["timing"]["peak_gpu_memory_bytes"] = torch.cuda.max_memory_allocated()
    return metrics
