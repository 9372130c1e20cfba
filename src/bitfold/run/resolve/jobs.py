"""The jobs of the stages that make the weights: calibrate, train and ptq."""

from pathlib import Path
from typing import Any, Literal

from bitfold.checkpoint.manifest import MANIFEST, LayerEntry, link_to, read_manifest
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
from bitfold.config.layout import Layout, Outline, StoredDtype
from bitfold.config.params import Params, Solver, TrainParams
from bitfold.config.reading import flatten, remove_key
from bitfold.console import notice
from bitfold.errors import BitfoldError, some
from bitfold.files import hash_file
from bitfold.formats.scheme import Search, needs_bfloat16
from bitfold.run.resolve.budget import bit_budget, byte_budget
from bitfold.run.resolve.checks import idle_settings
from bitfold.run.resolve.memory import position_storage, recomputes_above
from bitfold.run.resolve.plan import (
    Plan,
    aims_at_server,
    check_divides,
    left_in_float,
    make_activations,
    make_plan,
    select,
)
from bitfold.run.resolve.sources import missing

SECTIONS_THAT_MAKE_WEIGHTS = {"seed", "model", "data", "quant", "calibrate", "train", "ptq"}
# The parameters that decide each half of a calibration.
ROUNDING_KEYS = (
    *(f"calibrate.{key}" for key in ("samples", "init", "damping", "drift")),
    *(f"calibrate.{key}" for key in ("precision", "storage")),
    *(f"quant.{key}" for key in ("range", "range_p", "percentile")),
)
MASKING_KEYS = tuple(
    f"calibrate.{key}" for key in ("samples", "sparsity", "block_size", "partitions", "importance")
)


class WeightJobs:
    """Each job holds only what its stage uses: a sweep of quant.bits after LoRA trains once.

    The pipeline and the Python API both make these, and so meet the same checks.
    """

    def __init__(
        self, params: Params, ref: ModelRef, layout: Layout, outline: Outline | None = None
    ) -> None:
        """`quant.max_mb` needs the `outline`."""
        self._params, self._ref, self._layout = params, ref, layout
        train = params.train
        self._traits = train.traits
        parts = train.parts
        self.tied = layout.tied and ("head" in parts) == ("embeddings" in parts)
        solver = params.calibrate.init if self._traits.rounds else params.ptq.method
        # Only rounding to nearest can do without a layer's inputs.
        skipped = layout.idle_blocks if solver != "rtn" or params.quant.has_budget else []
        self.plan = make_plan(params, layout, self.tied, skipped)
        planned = {layout.targets[name].block for name in self.plan}
        if self.plan and (idle := [block for block in layout.idle_blocks if block not in planned]):
            notice(f"text never reaches {some(idle)}, so these blocks stay as they are")
        self.floats = left_in_float(layout, self.plan, self.tied)
        if self.plan and (
            layout.uncovered or layout.idle_blocks or layout.experts or layout.carried
        ):
            listed = (f"{kind} ({size:,} bytes)" for kind, size in self.floats.items())
            notice(f"left in float: {', '.join(listed)}")
        self.activations = make_activations(params, layout, self.plan)
        self.budget = bit_budget(params, layout, self.plan) if params.quant.target_bits else None
        if outline:
            self.budget = byte_budget(
                params, layout, outline, self.plan, self.activations, self.tied
            )
        self._trained_plan: Plan = {}
        if self._traits.rounds:
            self._trained_plan = {n: s for n, s in self.plan.items() if n in layout.layers}
            if not self._trained_plan:
                raise BitfoldError(
                    f"train.method {train.method} needs a quantized layer in the blocks"
                )
        if train.moves_codes and (
            vectors := {s.label for s in self._trained_plan.values() if s.has_codebook}
        ):
            raise BitfoldError(
                f"train.method {train.method} moves single codes, and {some(sorted(vectors))} "
                "rounds vectors. Use train.method scales or none, or a type such as Q2_K or Q3_K."
            )
        self._chosen = self._chosen_layers()
        self._targets = list(self._trained_plan) or self._chosen
        self._earlier = self._find_earlier()

    def _chosen_layers(self) -> list[str]:
        train, layout = self._params.train, self._layout
        if "targets" not in self._traits.reads:
            return []
        candidates = list(self._trained_plan) or [
            n for n in layout.layers if n not in layout.experts
        ]
        if self._traits.masks and self._params.calibrate.importance == "sylva":
            candidates = [n for n in candidates if layout.layers[n].block not in layout.idle_blocks]
        if train.targets:
            return select(train.targets, candidates, "train.targets")
        others = [
            t.stacked_in or t.parameter for t in (*layout.experts.values(), *layout.uncovered)
        ]
        if others and not self._trained_plan:
            notice(f"{train.method} leaves {some(dict.fromkeys(others))} as they are")
        return candidates

    def _rounding(self, plan: Plan, solver: Solver, **storing: Any) -> Rounding | None:
        quant, targets = self._params.quant, self._layout.targets
        if not plan:
            return None
        positive = aims_at_server(self._params) or bool(
            quant.act_bits and quant.act_symmetric is True
        )
        return Rounding(
            plan=plan,
            solver=solver,
            targets={name: targets[name] for name in plan},
            spans=self._layout.spans,
            search=Search(quant.range, quant.range_p, quant.percentile, solver != "rtn", positive),
            seed=self._params.seed,
            damping=self._params.calibrate.damping_of(solver),
            may_narrow=self._params.calibrate.precision == "auto",
            drift=solver == "guided" and self._drift(),
            budget=self.budget if self.budget and self.budget.options.keys() & plan else None,
            **storing,
        )

    def _drift(self) -> bool | Literal["auto"]:
        asked, obstacle = self._params.calibrate.drift, self._layout.drift_obstacle
        if asked is True and obstacle:
            raise BitfoldError(f"calibrate.drift cannot be corrected in a model {obstacle}")
        return not obstacle and asked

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
        params, train, masking = self._params, self._params.train, self._masking()
        if self._earlier or not (self._trained_plan or masking):
            return CalibrateJob(model=self._ref, earlier=self._earlier)
        loftq = "adapter_init" in self._traits.reads and train.adapter_init == "loftq"
        narrowest = min(
            min(t.rows, t.columns) for t in map(self._layout.layers.__getitem__, self._targets)
        )
        if loftq and train.adapter_rank > narrowest:
            raise BitfoldError(f"train.rank: a LoftQ start has a rank of at most {narrowest} here")
        keeps_source = self._traits.trains == "weights" and params.calibrate.init == "rtn"
        # With the same statistics, and so that training meets the embeddings as they will ship.
        with_outer = self._trained_plan and (
            params.quant.max_mb or params.calibrate.init == "guided"
        )
        outer = {n: s for n, s in self.plan.items() if with_outer and n not in self._trained_plan}
        deferred = list(outer) if train.parts & {"head", "embeddings"} else []
        rounding = self._rounding(
            self._trained_plan | (outer if params.quant.max_mb or not deferred else {}),
            params.calibrate.init,
            deferred=deferred if params.quant.max_mb else [],
            storage="none" if keeps_source else position_storage(params, self._layout),
            loftq_rank=train.adapter_rank if loftq else None,
        )
        static = self.activations and self.activations.observes and rounding
        return CalibrateJob(
            model=self._ref,
            seed=params.seed,
            samples=params.calibrate.rows,
            rounding=rounding,
            masking=masking,
            activations=self.activations if static else None,
            settings=self._calibration_settings(),
        )

    def _calibration_settings(self) -> dict[str, Any]:
        keys = (
            *(ROUNDING_KEYS if self._trained_plan else ()),
            *(MASKING_KEYS if self._traits.masks else ()),
        )
        values = flatten(self._params.model_dump())
        values["calibrate.samples"] = self._params.calibrate.rows
        return {key: values[key] for key in keys}

    def stated(self) -> dict[str, Any]:
        """The parameters that made the weights, for the model card and the report."""
        stated = self._params.model_dump(include=SECTIONS_THAT_MAKE_WEIGHTS, exclude_unset=True)
        for key in idle_settings(self._params):
            remove_key(stated, key)
        if not self._earlier:
            return stated
        if "adapter_init" in self._traits.reads and (
            before := read_manifest(Path(self._earlier.state)).train
        ):
            stated["train"]["adapter_init"] = before.adapter_init
        # A continued run keeps the earlier calibration. Format 1 did not record its settings.
        kept = read_manifest(Path(self._earlier.path) / "calibrate").settings
        defaults = flatten(Params().model_dump())
        for key, asked in self._calibration_settings().items():
            section, name = key.split(".")
            stated.setdefault(section, {}).pop(name, None)
            if key in kept:
                stated[section][name] = kept[key]
                if asked not in (kept[key], defaults[key]):
                    raise BitfoldError(
                        f"{key} is {asked}, but train.start_from keeps a calibration that was made "
                        f"with {kept[key]}. Set it to that, or start afresh."
                    )
                if asked != kept[key]:
                    notice(
                        f"train.start_from keeps a calibration with {key}: {kept[key]}, not {asked}"
                    )
        if not kept and self._calibration_settings():
            notice("train.start_from keeps the earlier calibration, whatever calibrate says here")
        return stated

    def train(self) -> TrainJob:
        train = self._params.train
        if not train.trains_anything:
            return TrainJob(model=self._ref, seed=0, train=TrainParams(method="none"), targets=[])
        cluster = read_cluster(train)
        return TrainJob(
            model=self._ref,
            processes=cluster.num_processes,
            sharded=cluster.sharded,
            seed=self._params.seed,
            train=train,
            recomputes_above=recomputes_above(self._params, self._layout),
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
        new_head = layout.head.size if layout.tied != self.tied else 0
        return PtqJob(
            model=self._ref,
            samples=self._params.calibrate.rows if rest or activations else 0,
            rounding=self._rounding(rest, self._params.ptq.method),
            activations=activations,
            weights=layout.weights + new_head,
            float_type=(float_type := self._float_type()),
            exempt=[*(f"{n}.weight" for n in self.plan), *layout.wide] if float_type else [],
            block_weights={
                name: target.size
                for name, target in layout.layers.items()
                if name in self.plan or target.block not in layout.idle_blocks
            },
        )

    def _float_type(self) -> StoredDtype | None:
        """The type in which a runtime will load what stays in float, if that could round it."""
        if needs_bfloat16(self.plan.values()):
            return "bfloat16"
        train, dtype = self._params.train, self._layout.dtype
        served = self.plan and "compressed-tensors" in self._params.export.formats
        return (
            dtype
            if served and dtype != "float32" and (train.tunes_in_float or train.parts)
            else None
        )

    def _find_earlier(self) -> Earlier | None:
        train, key = self._params.train, "train.start_from"
        if train.start_from is None:
            return None
        given = Path(train.start_from)
        state = given / "train" if (given / "train").is_dir() else given
        root = next((p for p in state.parents if (p / "calibrate" / MANIFEST).is_file()), None)
        if root is None or not (state / MANIFEST).is_file():
            raise missing(key, train.start_from, "a copy of artifacts/, with calibrate/ and train/")
        earlier = read_manifest(state)
        before = earlier.train or TrainParams(method="none")
        if earlier.activations and self.activations and self._params.quant.act_symmetric == "auto":
            kept = {"symmetric": earlier.activations.symmetric}
            self.activations = self.activations.model_copy(update=kept)
        same = {
            "model": earlier.model.fingerprint == self._ref.fingerprint,
            "calibrate folder": earlier.parent == link_to(root / "calibrate"),
            "train.targets": earlier.targets == self._targets,
            "quant": self._follows_plan(earlier.layers, read_manifest(root / "calibrate").layers),
            "train.centring": train.centring in (None, before.centring or 0),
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

    def _follows_plan(self, trained: dict[str, LayerEntry], starts: dict[str, LayerEntry]) -> bool:
        schemes = {name: entry.scheme for name, entry in (starts | trained).items()}
        options = self.budget.options if self.budget else {}
        return (
            trained.keys() == self._trained_plan.keys()
            and all(own in options.get(n, [self.plan.get(n)]) for n, own in schemes.items())
            and (self.budget is None or self.budget.after(schemes).can_be_met)
        )

    @property
    def rounds_after_tuning(self) -> bool:
        return self._params.train.tunes_in_float and bool(self.plan or self.activations)

    @property
    def train_activations(self) -> Activations | None:
        return self.activations if self._traits.rounds else None
