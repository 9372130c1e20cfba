"""`train.start_from`: checking that a run can go on from an earlier one."""

from pathlib import Path
from typing import Any

from bitfold.checkpoint.manifest import MANIFEST, Manifest, link_to, read_manifest
from bitfold.config.jobs import Earlier, TrainJob
from bitfold.config.params import Params
from bitfold.config.reading import flatten
from bitfold.config.solver import Budget
from bitfold.console import notice
from bitfold.errors import BitfoldError
from bitfold.export.exporter import Contents
from bitfold.files import hash_file, missing

KEY = "train.start_from"
# The parameters that decide each half of a calibration.
ROUNDING_KEYS = (
    *(f"calibrate.{key}" for key in ("samples", "tokens", "own_text", "init", "damping")),
    *(f"calibrate.{key}" for key in ("drift", "precision", "storage")),
    *(f"quant.{key}" for key in ("range", "range_p", "percentile")),
)
MASKING_KEYS = tuple(
    f"calibrate.{key}" for key in ("samples", "sparsity", "block_size", "partitions", "importance")
)


def calibration_settings(params: Params) -> dict[str, Any]:
    """Return the parameters that a calibration records, by key."""
    traits = params.train.traits
    keys = [*(ROUNDING_KEYS if traits.rounds else ()), *(MASKING_KEYS if traits.masks else ())]
    values = flatten(params.model_dump())
    return {key: values[key] for key in keys}


def continuing(
    contents: Contents, budget: Budget | None, job: TrainJob, stated: dict[str, Any]
) -> TrainJob:
    """Return the job with its earlier run, and put that run's settings into `stated`."""
    train, given = job.train, Path(job.train.start_from or "")
    state = given / "train" if (given / "train").is_dir() else given
    root = next((p for p in state.parents if (p / "calibrate" / MANIFEST).is_file()), None)
    if root is None or not (state / MANIFEST).is_file():
        raise missing(KEY, str(given), "a copy of artifacts/, with calibrate/ and train/")
    earlier, calibration = read_manifest(state), read_manifest(root / "calibrate")
    if not (before := earlier.train):
        raise BitfoldError(f"{KEY}: {given} trained nothing. Leave that key out.")
    activations = job.activations
    if earlier.activations and activations and contents.params.quant.act_symmetric == "auto":
        activations = activations.model_copy(update={"symmetric": earlier.activations.symmetric})
    same = {
        "model": earlier.model.fingerprint == job.model.fingerprint,
        "calibrate folder": earlier.parent == link_to(root / "calibrate"),
        "train.targets": earlier.targets == job.targets,
        "quant": _has_schemes(contents, budget, earlier, calibration),
        "train.centring": train.centring in (None, before.centring or 0),
        "activation setting": earlier.activations == activations,
        **{
            f"train.{name}": getattr(before, name) == getattr(train, name)
            for name in ("method", "rank", "alpha", "scales")
        },
    }
    if differing := [name for name, equal in same.items() if not equal]:
        raise BitfoldError(
            f"{KEY}: {given} had another {', '.join(differing)}. To go on from any result, "
            "export it as dense and give that folder as model.name."
        )
    if "adapter_init" in train.traits.reads:
        stated["train"]["adapter_init"] = before.adapter_init
    _keep_settings(contents.params, calibration.settings, stated)
    found = Earlier(path=str(root), state=str(state), fingerprint=hash_file(state / MANIFEST))
    return job.model_copy(update={"earlier": found, "activations": activations})


def _has_schemes(
    contents: Contents, budget: Budget | None, trained: Manifest, calibration: Manifest
) -> bool:
    """Return whether the earlier run's schemes are ones that this run could have had."""
    schemes = {name: entry.scheme for name, entry in (calibration.layers | trained.layers).items()}
    choices = {name: [scheme] for name, scheme in contents.schemes.items()}
    choices |= budget.choices if budget else {}
    rounds = contents.params.train.traits.rounds
    return (
        trained.layers.keys() == {n for n in choices if rounds and n in contents.layout.layers}
        and all(scheme in choices.get(name, []) for name, scheme in schemes.items())
        and (budget is None or budget.after(schemes).can_be_met)
    )


def _keep_settings(params: Params, kept: dict[str, Any], stated: dict[str, Any]) -> None:
    """A continued run keeps the earlier calibration. Format 1 did not record its settings."""
    asked, defaults = calibration_settings(params), flatten(Params().model_dump())
    for key, value in asked.items():
        section, name = key.split(".")
        stated.setdefault(section, {}).pop(name, None)
        if key not in kept:
            continue
        stated[section][name] = kept[key]
        if value not in (kept[key], defaults[key]):
            raise BitfoldError(
                f"{key} is {value}, but {KEY} keeps a calibration that was made "
                f"with {kept[key]}. Set it to that, or start afresh."
            )
        if value != kept[key]:
            notice(f"{KEY} keeps a calibration with {key}: {kept[key]}, not {value}")
    if asked and not kept:
        notice(f"{KEY} keeps the earlier calibration, whatever calibrate says here")
