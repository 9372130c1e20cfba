"""The training loop. It knows nothing of methods, and resumes from its last saved state."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from bitfold.console import notice, progress
from bitfold.errors import BitfoldError
from bitfold.methods.prepared import Prepared
from bitfold.store import Store
from bitfold.train.batches import Schedule
from bitfold.train.distributed import World
from bitfold.train.lr import rate_factors
from bitfold.train.objective import Objective, Selection
from bitfold.train.optimizer import Optimizer
from bitfold.train.sam import RULES
from bitfold.train.tracking import Tracker

STATE, PREVIOUS = "state", "previous"  # keys in the store
# Besides train.checkpoint_every, the state is saved on a timer.
SECONDS_BETWEEN_SAVES = 30
SHARE_FOR_SAVING = 0.02  # The timer grows so that saving takes at most this share of the time.

Figures = dict[str, float]  # "loss", and "score" if something else selects the best state


@dataclass
class History:
    step: int = 0
    tokens: int = 0
    skipped_steps: int = 0
    losses: list[float] = field(default_factory=list)
    validations: dict[int, Figures] = field(default_factory=dict)
    best_step: int = 0
    best_state: dict[str, Tensor] = field(default_factory=dict)
    step_seconds: list[float] = field(default_factory=list)


def merit(figures: Figures) -> tuple[float, float]:
    """Return a key that is larger for a better validation: by score first, then by loss."""
    return figures.get("score", 0.0), -figures["loss"]


@dataclass
class Loop:
    prepared: Prepared
    objective: Objective
    optimizer: Optimizer
    schedule: Schedule
    validate: Callable[[], Figures]
    end_epoch: Callable[[int], None]
    tracker: Tracker
    seed: int
    resume_folder: Path | None  # None in a process that does not write

    @cached_property
    def _state_folder(self) -> Path | None:
        """Return where this process saves its state, or None if it saves none.

        Each process of a sharded run saves its part, in its machine's folder.
        """
        world = self.objective.world
        if not world.sharded:
            return self.resume_folder
        folders = [path for path in world.gather(self.resume_folder)[: world.rank + 1] if path]
        return folders[-1] / f"process-{world.rank}"

    def run(self) -> History:
        """Train, and leave the model in its best validated state, which may be its first."""
        train, schedule = self.prepared.setup.train, self.schedule
        history = self._resume()
        factors = rate_factors(train, schedule.steps)
        steps = schedule.from_step(history.step)
        bar = progress(steps, "Training", "step", schedule.steps, history.step)
        due = time.monotonic() + SECONDS_BETWEEN_SAVES
        for selections in bar:
            if self._reached_target(history):
                break
            self._step(history, selections, factors[history.step])
            bar.set_postfix(loss=f"{history.losses[-1]:.4f}", refresh=False)
            if schedule.validates_after(history.step):
                self._validate(history)
            if history.step % schedule.steps_per_epoch == 0:
                self.end_epoch(history.step // schedule.steps_per_epoch)
            last = history.step == schedule.steps or self._reached_target(history)
            late = self.objective.world.from_first(time.monotonic() > due)
            if history.step % train.checkpoint_every == 0 or last or late:
                due = self._save(history)
        bar.close()
        self.optimizer.free()
        self.prepared.restore(history.best_state)
        history.best_state.clear()
        self.prepared.model.eval()
        return history

    def _save(self, history: History) -> float:
        """Save the state, and return the time at which the next save is due."""
        started = time.monotonic()
        state = {"history": vars(history), "optimizer": self.optimizer.state_dict()}
        if folder := self._state_folder:
            save_state(folder, state)
        return started + max(SECONDS_BETWEEN_SAVES, (time.monotonic() - started) / SHARE_FOR_SAVING)

    def _resume(self) -> History:
        world, folder = self.objective.world, self._state_folder
        if folder and world.sharded:
            state = _common_state(folder, world)
        else:
            state = world.from_first(load_state(folder) if folder and world.rank == 0 else None)
        if state is None:
            history = History()
            self._validate(history)
            return history
        self.optimizer.load_state_dict(state["optimizer"])
        if world.writes:
            notice(f"resuming after step {state['history']['step']}")
        return History(**state["history"])

    def _step(self, history: History, selections: list[Selection], lr_factor: float) -> None:
        started = time.perf_counter()
        train = self.prepared.setup.train
        accelerator = self.objective.world.accelerator
        history.step += 1
        # Seeded by the step, so a replay or a resumed run draws the same dropout and noise.
        seeds = np.random.SeedSequence([self.seed, history.step]).generate_state(2).tolist()

        def replay(weight: float) -> float:
            torch.manual_seed(seeds[0] + accelerator.process_index)
            return self.objective.mean(selections, weight)

        self._enter_training_mode()
        generator = torch.Generator(accelerator.device).manual_seed(seeds[1])
        parameters: list[Tensor] = list(self.prepared.parameters().values())
        loss = RULES[train.rule](replay, parameters, train, generator)
        if not math.isfinite(loss):
            raise _diverged(f"the loss is {loss}", history.step)
        if not self.optimizer.step(lr_factor):
            if not accelerator.scaler:
                raise _diverged("the gradient is not finite", history.step)
            history.skipped_steps += 1  # float16 overflowed, and the loss scale has been lowered
        history.losses.append(loss)
        history.tokens += self.objective.tokens(selections)
        history.step_seconds.append(time.perf_counter() - started)
        self.tracker.log({"train/loss": loss, "train/rate_factor": lr_factor}, history.step)

    def _enter_training_mode(self) -> None:
        model: nn.Module = self.prepared.model
        # The teacher has no dropout, so a student with it would chase noise.
        model.train(self.objective.teacher is None)
        for name, module in model.named_modules():
            checkpointed = isinstance(module, GradientCheckpointingLayer)
            if checkpointed or "lora_dropout" in name:
                module.training = True

    def _validate(self, history: History) -> None:
        self.prepared.model.eval()
        with self.tracker.histograms(history.step):
            figures = self.validate()
        if not math.isfinite(figures["loss"]):
            raise _diverged(f"the validation loss is {figures['loss']}", history.step)
        history.validations[history.step] = figures
        if history.step == 0 or merit(figures) > merit(history.validations[history.best_step]):
            history.best_state = self.prepared.state()
            history.best_step = history.step
        self.tracker.log({f"validation/{k}": v for k, v in figures.items()}, history.step)

    def _reached_target(self, history: History) -> bool:
        target = self.prepared.setup.train.stop_at
        if target is None:
            return False
        best = history.validations[history.best_step]
        return best["score"] >= target if "score" in best else best["loss"] <= target


def _diverged(what: str, step: int) -> BitfoldError:
    return BitfoldError(
        f"{what} at step {step}. Nothing was published, and the last checkpoint is kept. "
        "Lower train.lr, or set train.precision: float32."
    )


def save_state(folder: Path, state: dict[str, Any]) -> None:
    store = Store(folder)
    if store.path(STATE).exists():
        store.path(STATE).replace(store.path(PREVIOUS))
    store.put(STATE, state)


def load_state(folder: Path) -> dict[str, Any] | None:
    """Return the newest state that is intact."""
    store = Store(folder)
    return next((store.read(key) for key in (STATE, PREVIOUS) if store.has(key)), None)


def _common_state(folder: Path, world: World) -> dict[str, Any] | None:
    """Return this process's state at the newest step that all processes have saved.

    A run may die after only some processes have saved. Those go back by one state.
    """
    store = Store(folder)
    while True:
        state = load_state(folder)
        steps = world.gather(state["history"]["step"] if state else 0)
        if len(set(steps)) == 1:
            return state
        if steps[world.rank] > min(steps):
            store.discard(STATE if store.has(STATE) else PREVIOUS)
