"""The jobs of the stages that make the weights: calibrate, train and ptq."""

import math
from dataclasses import replace
from pathlib import Path

from bitfold.config.cluster import read_cluster
from bitfold.config.jobs import (
    Activations,
    CalibrateJob,
    Earlier,
    Masking,
    ModelRef,
    PtqJob,
    Rounding,
    TrainJob,
)
from bitfold.config.methods import TRAITS, adapter_rank, trained_parts, trains_anything
from bitfold.config.params import Params, Solver, TrainParams
from bitfold.errors import BitfoldError, some
from bitfold.files import hash_file
from bitfold.models.layout import Layout
from bitfold.models.manifest import MANIFEST, LayerEntry, link_to, read_manifest
from bitfold.resolve.plan import (
    Plan,
    check_divides,
    make_activations,
    make_budget,
    make_plan,
    select,
)
from bitfold.resolve.sources import check_outside_artifacts, missing


class WeightJobs:
    """Each job holds only what its stage uses: a sweep of quant.bits after LoRA trains once."""

    def __init__(self, params: Params, ref: ModelRef, layout: Layout) -> None:
        self._params, self._ref, self._layout = params, ref, layout
        train = params.train
        self._traits = TRAITS[train.method]
        parts = trained_parts(train)
        self.tied = layout.tied and ("head" in parts) == ("embeddings" in parts)
        self.plan = make_plan(params.quant, layout, self.tied, train.method)
        self._budget = make_budget(params.quant, layout, self.plan)
        self.activations = make_activations(params.quant, layout, self.plan)
        self._trained_plan: Plan = {}
        if self._traits.rounds:
            self._trained_plan = {n: s for n, s in self.plan.items() if n in layout.layers}
            if not self._trained_plan:
                raise BitfoldError(
                    f"train.method {train.method} needs a quantized layer in the blocks"
                )
        self._chosen = self._chosen_layers()
        self._targets = list(self._trained_plan) or self._chosen
        self._earlier = self._find_earlier()

    def _chosen_layers(self) -> list[str]:
        train, layout = self._params.train, self._layout
        if "targets" not in self._traits.reads:
            return []
        candidates = list(self._trained_plan or layout.layers)
        if train.targets:
            return select(train.targets, candidates, "train.targets")
        if layout.uncovered and not self._trained_plan:
            raise BitfoldError(
                f"{train.method} cannot train {some(layout.uncovered)}, which are not linear "
                "layers. Name the layers to train in train.targets."
            )
        return candidates

    def _rounding(self, plan: Plan, solver: Solver) -> Rounding | None:
        quant = self._params.quant
        if not plan:
            return None
        return Rounding(
            plan=plan,
            solver=solver,
            range=quant.range,
            range_p=quant.range_p,
            percentile=quant.percentile,
            damping=self._params.calibrate.damping,
            budget=self._budget if self._budget and self._budget.layers[0] in plan else None,
        )

    def _masking(self) -> Masking | None:
        settings = self._params.calibrate
        if not self._traits.masks:
            return None
        shapes = {name: self._layout.layers[name] for name in self._chosen}
        sides = {
            f"{n} {side}": getattr(m, side)
            for n, m in shapes.items()
            for side in ("rows", "columns")
        }
        check_divides(settings.block_size, sides, "calibrate.block_size", "size")
        return Masking(
            layers=self._chosen,
            sparsity=settings.sparsity,
            block_size=settings.block_size,
            partitions=settings.partitions,
            importance=settings.importance,
        )

    def calibrate(self) -> CalibrateJob:
        params, train = self._params, self._params.train
        rounding, masking = (
            self._rounding(self._trained_plan, params.calibrate.init),
            self._masking(),
        )
        if self._earlier or not (rounding or masking):
            return CalibrateJob(model=self._ref, earlier=self._earlier)
        loftq = "adapter_init" in self._traits.reads and train.adapter_init == "loftq"
        narrowest = min(min(m.rows, m.columns) for m in map(self._layout.matrix, self._targets))
        if loftq and adapter_rank(train) > narrowest:
            raise BitfoldError(f"train.rank: a LoftQ start has a rank of at most {narrowest} here")
        static = self.activations and self.activations.range != "dynamic" and rounding
        keeps_source = train.method == "qat" and params.calibrate.init == "rtn"
        return CalibrateJob(
            model=self._ref,
            seed=params.seed,
            samples=params.calibrate.samples,
            rounding=rounding,
            storage="none" if keeps_source else params.calibrate.storage if rounding else "auto",
            loftq_rank=adapter_rank(train) if loftq else None,
            masking=masking,
            activations=self.activations if static else None,
        )

    def train(self) -> TrainJob:
        train = self._params.train
        if not trains_anything(train):
            return TrainJob(model=self._ref, seed=0, train=TrainParams(method="none"), targets=[])
        cluster = read_cluster(train)
        return TrainJob(
            model=self._ref,
            processes=cluster.num_processes,
            sharded=cluster.sharded,
            seed=self._params.seed,
            train=train,
            targets=self._targets,
            activations=self.train_activations,
            earlier=self._earlier,
            answers=self._params.answers if train.select_by == "accuracy" else None,
        )

    def ptq(self) -> PtqJob:
        layout = self._layout
        rest = {
            name: scheme for name, scheme in self.plan.items() if name not in self._trained_plan
        }
        activations = None if self._traits.rounds else self.activations
        new_head = layout.vocabulary.rows * layout.vocabulary.columns * (layout.tied != self.tied)
        return PtqJob(
            model=self._ref,
            samples=self._params.calibrate.samples if rest or activations else 0,
            rounding=self._rounding(rest, self._params.ptq.method),
            activations=activations,
            weights=layout.weights + new_head,
            block_weights={name: m.rows * m.columns for name, m in layout.layers.items()},
        )

    def _find_earlier(self) -> Earlier | None:
        train, key = self._params.train, "train.start_from"
        if train.start_from is None:
            return None
        given = Path(train.start_from)
        check_outside_artifacts(given, key)
        state = given / "train" if (given / "train").is_dir() else given
        root = next((p for p in state.parents if (p / "calibrate" / MANIFEST).is_file()), None)
        if root is None or not (state / MANIFEST).is_file():
            raise missing(key, train.start_from, "a copy of artifacts/, with calibrate/ and train/")
        earlier = read_manifest(state)
        before = earlier.train or TrainParams(method="none")
        same = {
            "model": earlier.model.fingerprint == self._ref.fingerprint,
            "calibrate folder": earlier.parent == link_to(root / "calibrate"),
            "train.targets": earlier.targets == self._targets,
            "quant": self._follows_plan(earlier.layers),
            "activation setting": earlier.activations == self.train_activations,
            **{
                f"train.{name}": getattr(before, name) == getattr(train, name)
                for name in ("method", "rank", "alpha", "scales")
            },
        }
        if differing := [name for name, equal in same.items() if not equal]:
            raise BitfoldError(
                f"{key}: {given} had another {', '.join(differing)}. To go on from any result, "
                "export it as dense and give that folder as model.name."
            )
        return Earlier(path=str(root), state=str(state), fingerprint=hash_file(state / MANIFEST))

    def _follows_plan(self, layers: dict[str, LayerEntry]) -> bool:
        plan, budget = dict(self._trained_plan), self._budget
        if budget and plan and plan.keys() == layers.keys():
            allotted = [layers[name] for name in budget.layers]
            if sum(entry.scheme.bits * math.prod(entry.shape) for entry in allotted) > budget.bits:
                return False
            plan |= {n: replace(plan[n], bits=layers[n].scheme.bits) for n in budget.layers}
        return {name: entry.scheme for name, entry in layers.items()} == plan

    @property
    def train_activations(self) -> Activations | None:
        return self.activations if self._traits.rounds else None
