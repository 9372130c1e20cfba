"""Assembling one training run from its job."""

import shutil
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

import torch

from bitfold.checkpoint.calibration import Calibration
from bitfold.checkpoint.manifest import link_to
from bitfold.checkpoint.tensors import write_checkpoint
from bitfold.config.jobs import TrainJob
from bitfold.config.params import TrainParams
from bitfold.console import notice
from bitfold.data.store import TokenFiles, TokenRows
from bitfold.devices import best_device
from bitfold.files import Metrics, atomic_folder
from bitfold.layers.sharding import local
from bitfold.methods.prepared import Prepared, prepare
from bitfold.methods.setup import Setup
from bitfold.methods.trained import load_trained, trained_checkpoint
from bitfold.models.graph import Model, part_parameters
from bitfold.models.load import source_dtype
from bitfold.train.batches import Schedule
from bitfold.train.distributed import World
from bitfold.train.loop import Figures, History, Loop
from bitfold.train.lr import Rates, choose_rates, parameter_groups
from bitfold.train.objective import Objective, Selection, Teacher
from bitfold.train.optimizer import Optimizer
from bitfold.train.sam import hessian_trace
from bitfold.train.scoring import make_scorer
from bitfold.train.tracking import Tracker


@dataclass(frozen=True)
class TrainInputs:
    open_source: Callable[[], Model]
    tokens: TokenFiles
    calibration: Path


def train_model(
    job: TrainJob, world: World, inputs: TrainInputs, scratch: Path | None, folder: Path
) -> Metrics:
    """Train, and write the best state to `folder`. Only a process that writes has a `scratch`."""
    calibration = link_to(inputs.calibration)
    rows = TokenRows(inputs.tokens.train)
    train = job.train
    held_out = _validation_batches(TokenRows(inputs.tokens.validation), train)
    schedule = Schedule(rows, train, job.seed, sum(len(batch.indices) for batch in held_out))
    score = make_scorer(job, inputs.tokens)

    teacher = None
    if train.distils:
        needed = chain(chain.from_iterable(schedule.from_step(0)), held_out)
        teacher = Teacher(inputs.open_source(), needed, train.teacher, world)
    prepared, rates = _prepare(job, world, inputs)
    if teacher and not job.sharded:
        teacher.share_head(prepared.model)
    objective = Objective(prepared.model, world, teacher)
    stored = _stored_dtypes(prepared, job)
    groups = parameter_groups(prepared, rates)
    optimizer = Optimizer(groups, train, stored, world.accelerator.scaler)

    @torch.no_grad()
    def validate() -> Figures:
        figures = {"loss": objective.mean(held_out)}
        if score:  # Every process scores all items, and one result counts.
            figures["score"] = world.from_first(world.run(partial(score, prepared.model)))
        return figures

    def write(target: Path) -> None:
        manifest, tensors = trained_checkpoint(
            prepared, job.model, calibration, world.run, world.writes
        )
        if world.writes:
            write_checkpoint(target, manifest, tensors)

    def end_epoch(epoch: int) -> None:
        if not train.keep_epochs:
            return
        if scratch:
            with atomic_folder(scratch / f"epoch-{epoch}") as target:
                write(target)
        else:
            write(folder)  # This process only helps to gather the tensors.

    tracker = Tracker(world.accelerator, prepared)
    history = Loop(
        prepared, objective, optimizer, schedule, validate, end_epoch, tracker, job.seed, scratch
    ).run()
    metrics = _metrics(prepared, history, "distill" if teacher else "ce")
    if train.hessian_draws:
        metrics["hessian_trace"] = _hessian_trace(prepared, objective, held_out, job.seed)
    write(folder)
    if scratch:
        for kept in scratch.glob("epoch-*"):
            shutil.copytree(kept, folder / kept.name)
    return metrics


def _prepare(job: TrainJob, world: World, inputs: TrainInputs) -> tuple[Prepared, Rates]:
    model = inputs.open_source()
    torch.manual_seed(job.seed)
    setup = Setup(job.train, job.targets, Calibration.read(inputs.calibration), job.activations)
    prepared = prepare(model, setup, job.sharded)
    rates = choose_rates(prepared)
    if job.train.gradient_checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": False})
    world.adopt(model)
    if job.earlier:
        load_trained(prepared, Path(job.earlier.state))
    # The model has all that it needs of the calibration, which would otherwise stay in memory.
    return replace(prepared, setup=replace(setup, calibration=Calibration())), rates


def _validation_batches(rows: TokenRows, train: TrainParams) -> list[Selection]:
    count = min(train.validation_rows or len(rows), len(rows))
    by_length = rows.lengths()[:count].argsort(kind="stable").tolist()
    size = 2 * train.batch_size  # Without gradients there is room.
    return [Selection(rows, by_length[at : at + size]) for at in range(0, count, size)]


def _stored_dtypes(prepared: Prepared, job: TrainJob) -> dict[torch.Tensor, torch.dtype]:
    """Return the source's dtype for each head or embedding matrix that trains in another dtype."""
    dtype = source_dtype(job.model)
    large = [p for part in ("head", "embeddings") for p in part_parameters(prepared.model, part)]
    return {p: dtype for p in large if p.requires_grad and p.ndim > 1 and dtype != p.dtype}


def _hessian_trace(
    prepared: Prepared, objective: Objective, rows: list[Selection], seed: int
) -> float:
    scaler = objective.world.accelerator.scaler
    trace = hessian_trace(
        lambda weight: objective.mean(rows, weight),
        list(prepared.parameters().values()),
        prepared.setup.train.hessian_draws,
        torch.Generator(objective.world.accelerator.device).manual_seed(seed),
    )
    return trace / (scaler.get_scale() if scaler else 1.0)


def _metrics(prepared: Prepared, history: History, objective: str) -> Metrics:
    if history.step and not history.best_step and prepared.setup.train.tunes:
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
            local(tensor).nbytes for tensor in prepared.model.state_dict().values()
        )
        if best_device().type == "cuda":
            metrics["timing"]["peak_gpu_memory_bytes"] = torch.cuda.max_memory_allocated()
    return metrics
