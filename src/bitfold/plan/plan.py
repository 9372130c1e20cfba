"""The plan: what each stage that makes the weights will do.

The pipeline and the Python API both make one, and so meet the same checks. Each job holds only
what its stage uses, so a sweep of sizes measures once, and a sweep of bits after LoRA trains once.
"""

from dataclasses import dataclass
from typing import Any

from bitfold.config.cluster import read_cluster
from bitfold.config.jobs import (
    ROWS_FOR_MASKS,
    Activations,
    CalibrateJob,
    CalibrationText,
    Masking,
    ModelRef,
    PtqJob,
    Rounding,
    Start,
    TrainJob,
)
from bitfold.config.layout import Layout, Outline, StoredDtype
from bitfold.config.params import Params, TrainParams
from bitfold.config.reading import remove_key
from bitfold.config.solver import Budget, Schemes, Solver
from bitfold.console import notice
from bitfold.errors import BitfoldError, some
from bitfold.export.exporter import Contents
from bitfold.export.table import check_formats, exporter
from bitfold.formats.scheme import needs_bfloat16
from bitfold.plan import defaults, text
from bitfold.plan.budget import bit_budget, byte_budget, with_size
from bitfold.plan.checks import idle_settings
from bitfold.plan.earlier import calibration_settings, continuing
from bitfold.plan.schemes import (
    check_divides,
    choose_schemes,
    has_integer_kernels,
    left_in_float,
    make_activations,
    select,
)

SECTIONS_THAT_MAKE_WEIGHTS = {"seed", "model", "data", "quant", "calibrate", "train", "ptq"}


@dataclass(frozen=True)
class Plan:
    contents: Contents  # with the parameters as they will run
    tied: bool  # whether the head will still be the embeddings
    stated: dict[str, Any]  # the parameters that make the weights, for the card and the report
    budget: Budget | None
    floats: dict[str, int]  # the bytes of each kind of tensor that stays in float
    calibrate: CalibrateJob
    train: TrainJob
    ptq: PtqJob

    @property
    def params(self) -> Params:
        return self.contents.params

    @property
    def schemes(self) -> Schemes:
        return self.contents.schemes

    @property
    def activations(self) -> Activations | None:
        return self.contents.activations

    @property
    def rounding(self) -> Rounding | None:
        """How the blocks are rounded: for the start of training, or else by ptq."""
        return self.calibrate.start.rounding if self.calibrate.start else self.ptq.rounding

    @property
    def quantizes(self) -> bool:
        return bool(self.schemes or self.activations)

    @property
    def calibration(self) -> CalibrationText | None:
        """The text that tokenize must write for the solvers, the ranges or a start's masks."""
        measurements = (
            self.calibrate.measurement,
            self.ptq.rounding and self.ptq.rounding.measurement,
        )
        needs_text = any(measurement and measurement.needs_text for measurement in measurements)
        observes = self.activations and self.activations.observes
        if not (needs_text or observes or self.calibrate.masking):
            return None
        both = self.calibrate.samples, self.ptq.samples
        return next((samples for samples in both if not isinstance(samples, int)), None)


def make_plan(given: Params, ref: ModelRef, layout: Layout, outline: Outline | None = None) -> Plan:
    """A size, given or by default, needs the `outline` of the model in the first export."""
    asked = defaults.with_method(given)
    parts = asked.train.parts
    tied = layout.tied and ("head" in parts) == ("embeddings" in parts)
    if outline:
        asked = with_size(asked, layout, outline, tied)
    schemes = choose_schemes(asked, layout, tied)
    floats = left_in_float(layout, schemes, tied)
    _note_floats(layout, schemes, floats)
    params = defaults.without_idle_training(asked, layout, schemes)
    contents = Contents(params, layout, schemes, make_activations(params, layout, schemes))
    check_formats(params.export.formats, contents)

    budget = None
    if params.quant.target_bits:
        budget = bit_budget(contents)
    elif outline and params.quant.max_mb:
        budget = byte_budget(contents, outline, tied)
    for name in params.export.formats[:1]:
        exporter(name).check_as_first(contents)
    for name in params.export.formats:
        for sentence in exporter(name).notes(contents, budget):
            notice(f"{name}: {sentence}")

    stated = given.model_dump(include=SECTIONS_THAT_MAKE_WEIGHTS, exclude_unset=True)
    for key in idle_settings(asked):
        remove_key(stated, key)
    stated |= {"export": params.export.files} if params.export.files else {}
    jobs = _Jobs(contents, ref, budget, tied)
    calibrate, train, ptq = jobs.calibrate(), jobs.train(), jobs.ptq()
    if params.train.start_from:
        train = continuing(contents, budget, train, stated)
        calibrate = CalibrateJob(model=ref, earlier=train.earlier)
    return Plan(contents, tied, stated, budget, floats, calibrate, train, ptq)


def _note_floats(layout: Layout, schemes: Schemes, floats: dict[str, int]) -> None:
    if not schemes:
        return
    quantized = {target.block for name, target in layout.layers.items() if name in schemes}
    if idle := [block for block in layout.idle_blocks if block not in quantized]:
        notice(f"text never reaches {some(idle)}, so these blocks stay as they are")
    if layout.uncovered or layout.idle_blocks or layout.experts or layout.carried:
        listed = (f"{kind} ({size:,} bytes)" for kind, size in floats.items())
        notice(f"left in float: {', '.join(listed)}")


class _Jobs:
    def __init__(
        self, contents: Contents, ref: ModelRef, budget: Budget | None, tied: bool
    ) -> None:
        self._params, self._layout, self._schemes = (
            contents.params,
            contents.layout,
            contents.schemes,
        )
        self._activations, self._ref, self._budget, self._tied = (
            contents.activations,
            ref,
            budget,
            tied,
        )
        self._rounded = _layers_trained_rounded(contents)
        self._chosen = _layers_chosen(contents, list(self._rounded))

    def calibrate(self) -> CalibrateJob:
        params, start, masking = self._params, self._start(), self._masking()
        common: dict[str, Any] = {"model": self._ref, "samples": text.samples(params, self._layout)}
        if masking and not start and params.calibrate.samples == "auto":
            common["samples"] = ROWS_FOR_MASKS  # of the task, whatever ptq is calibrated on
        if start or masking:
            observes = start and self._activations and self._activations.observes
            return CalibrateJob(
                **common,
                seed=params.seed,
                measurement=start.rounding.measurement if start else None,
                start=start,
                masking=masking,
                activations=self._activations if observes else None,
                settings=calibration_settings(params),
            )
        # After training, ptq must measure the trained model instead.
        rounding = None if params.train.trains_anything else self.ptq().rounding
        if rounding and rounding.measurement.needs_text:
            return CalibrateJob(**common, measurement=rounding.measurement)
        return CalibrateJob(model=self._ref)

    def train(self) -> TrainJob:
        params, train = self._params, self._params.train
        if not train.trains_anything:
            return TrainJob(model=self._ref, seed=0, train=TrainParams(method="none"), targets=[])
        cluster = read_cluster(train)
        return TrainJob(
            model=self._ref,
            processes=cluster.num_processes,
            sharded=cluster.sharded,
            seed=params.seed,
            train=train,
            longest_row_kept=defaults.longest_row_kept(params, self._layout),
            targets=list(self._rounded) or self._chosen,
            activations=self._activations if train.traits.rounds else None,
            answers=params.answers if train.select_by == "accuracy" else None,
        )

    def ptq(self) -> PtqJob:
        params, layout, schemes = self._params, self._layout, self._schemes
        tables = {
            table.name: schemes[table.name] for table in layout.tables if table.name in schemes
        }
        rest = {n: s for n, s in schemes.items() if n not in self._rounded and n not in tables}
        activations = None if params.train.traits.rounds else self._activations
        float_type = self._float_type()
        return PtqJob(
            model=self._ref,
            samples=text.samples(params, layout) if rest or activations else 0,
            rounding=self._rounding(rest, params.ptq.method) if rest else None,
            tables=tables,
            activations=activations,
            weights=layout.weights + (layout.head.size if layout.tied != self._tied else 0),
            float_type=float_type,
            exempt=[*(f"{name}.weight" for name in schemes), *layout.wide] if float_type else [],
            block_weights={
                name: target.size
                for name, target in layout.layers.items()
                if name in schemes or target.block not in layout.idle_blocks
            },
        )

    def _rounding(self, schemes: Schemes, solver: Solver) -> Rounding:
        params, layout, budget = self._params, self._layout, self._budget
        # The embeddings and the head are always measured, since another size may quantize them.
        targets = {name: target for name, target in layout.layers.items() if name in schemes}
        targets |= {target.name: target for target in layout.outside(self._tied)}
        return Rounding(
            measurement=defaults.measurement(params, layout, solver, targets),
            solver=defaults.solver_settings(params, layout, solver, has_integer_kernels(params)),
            schemes=schemes,
            budget=budget if budget and budget.choices.keys() & schemes else None,
        )

    def _start(self) -> Start | None:
        params, layout, train = self._params, self._layout, self._params.train
        if not self._rounded:
            return None
        loftq = "adapter_init" in train.traits.reads and train.adapter_init == "loftq"
        rank = min(min(layout.layers[n].rows, layout.layers[n].columns) for n in self._rounded)
        if loftq and train.adapter_rank > rank:
            raise BitfoldError(f"train.rank: a LoftQ start has a rank of at most {rank} here")
        trains_outside = bool(train.parts & {"head", "embeddings"})
        # A size must set their share aside even if they train first.
        with_outside = params.quant.max_mb or (
            defaults.rounds_outside_early(params) and not trains_outside
        )
        tables = [table.name for table in layout.tables]
        schemes = {name: scheme for name, scheme in self._schemes.items() if name not in tables}
        schemes = schemes if with_outside else self._rounded
        return Start(
            rounding=self._rounding(schemes, params.calibrate.init),
            storage=defaults.position_storage(params, layout),
            loftq_rank=train.adapter_rank if loftq else None,
            deferred=[name for name in schemes if trains_outside and name not in self._rounded],
        )

    def _masking(self) -> Masking | None:
        settings = self._params.calibrate
        if not self._params.train.traits.masks:
            return None
        sides = {
            f"{name} {side}": getattr(self._layout.layers[name], side)
            for name in self._chosen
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

    def _float_type(self) -> StoredDtype | None:
        """Return the type in which a runtime loads what stays in float, if that could round it."""
        train = self._params.train
        if needs_bfloat16(self._schemes.values()):
            return "bfloat16"
        if not (self._schemes and (train.tunes_in_float or train.parts)):
            return None
        types = (exporter(name).float_type(self._layout) for name in self._params.export.formats)
        return next(filter(None, types), None)


def _layers_trained_rounded(contents: Contents) -> Schemes:
    """Return the layers that train through the quantizer."""
    train = contents.params.train
    if not train.traits.rounds:
        return {}
    schemes = {name: s for name, s in contents.schemes.items() if name in contents.layout.layers}
    if not schemes:
        raise BitfoldError(f"train.method {train.method} needs a quantized layer in the blocks")
    codebooks = sorted({scheme.label for scheme in schemes.values() if scheme.has_codebook})
    if train.moves_codes and codebooks:
        raise BitfoldError(
            f"train.method {train.method} moves single codes, and {some(codebooks)} "
            "rounds vectors. Use train.method scales or none, or a type such as Q2_K or Q3_K."
        )
    return schemes


def _layers_chosen(contents: Contents, rounded: list[str]) -> list[str]:
    """Return the layers that a method which reads `train.targets` trains."""
    params, layout, train = contents.params, contents.layout, contents.params.train
    if "targets" not in train.traits.reads:
        return []
    candidates = rounded or [name for name, t in layout.layers.items() if t.expert is None]
    if train.traits.masks and params.calibrate.importance == "sylva":
        candidates = [n for n in candidates if layout.layers[n].block not in layout.idle_blocks]
    if train.targets:
        return select(train.targets, candidates, "train.targets")
    others = [t.stacked_in or t.parameter for t in (*layout.experts.values(), *layout.uncovered)]
    if others and not rounded:
        notice(f"{train.method} leaves {some(dict.fromkeys(others))} as they are")
    return candidates
