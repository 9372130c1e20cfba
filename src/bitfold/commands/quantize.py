"""bitfold quantize, and the options that `bitfold plan` shares with it."""

import sys
from copy import deepcopy
from decimal import Decimal
from pathlib import Path
from typing import Any

from bitfold.commands.project import find_recipe
from bitfold.config.jobs import ModelJob
from bitfold.config.params import SIZE_KEYS
from bitfold.config.reading import flatten, nested, overlay, parse_params, read_yaml, remove_key
from bitfold.errors import BitfoldError, first_line, suggest
from bitfold.formats.scheme import PRESET_BITS, TYPES
from bitfold.machine import prepare_process
from bitfold.plan.checks import idle_settings
from bitfold.plan.defaults import with_method
from bitfold.report.text import plain_table
from bitfold.report.verdict import summary_text
from bitfold.run import quantize as one_process
from bitfold.run.ladder_card import sizes_table
from bitfold.run.output import CARD, REPORT
from bitfold.run.runner import read_job
from bitfold.run.workspace import Workspace


def quantize(model: str, output: Path, overwrite: bool, **options: Any) -> None:
    runs = runs_from(model, **options)
    samples = flatten(settings_from({}, options["set_param"])).get("calibrate.samples")

    def before_stage(stage: str, workspace: Workspace) -> None:
        if stage == "baseline" and isinstance(samples, int):
            rows = workspace.read_metrics("tokenize")["tokenize"]["train"]["rows"]
            if rows < samples:
                raise BitfoldError(
                    f"calibrate.samples is {samples}, but data.train has only {rows} rows. Add "
                    "text, or set calibrate.tokens instead."
                )
        if isinstance(job := read_job(stage, workspace), ModelJob):
            prepare_process(job.model.weights)  # The model's size is known only after resolve.

    prepare_process()
    try:
        result = one_process.quantize(model, output, runs, before_stage, overwrite)
    except KeyboardInterrupt:
        sys.exit("error: interrupted. Run the same command again to go on.")
    if result.ladder:
        header, *rows = sizes_table(result.ladder)
        print(f"\n{plain_table(header, rows)}\n")
        print(*(f"Model:  {output / rung.place}" for rung in result.ladder), sep="\n")
        print(f"Card:   {output / CARD}")
    else:
        print(f"\n{summary_text(result.metrics[None])}\n")
        print(f"Model:  {output}\nReport: {output / REPORT}")


def runs_from(
    model: str,
    recipe: list[str],
    format: list[str],
    bits: float | None,
    type: list[str] | None,
    max_mb: list[float] | None,
    max_gb: list[float] | None,
    fit: list[float] | None,
    context: int | None,
    data: list[str],
    only_data: bool,
    gguf_from: str | None,
    mmproj: str | None,
    set_param: list[str],
) -> list[dict[str, Any]]:
    """Return the parameters of each size. Recipes apply first, and options override them."""
    recipes: dict[str, Any] = {}
    for name in recipe:
        overlay(recipes, read_yaml(find_recipe(name)))
    stated = flatten(overlay(deepcopy(recipes), settings_from({}, set_param)))
    is_for_gguf = gguf_from or mmproj or fit or PRESET_BITS.keys() & (type or ())
    formats = format or (["gguf"] if is_for_gguf and "export.formats" not in stated else None)
    # A recipe with rules, as `gguf` has, is for one type throughout.
    first = (formats or stated.get("export.formats") or [None])[0]
    takes_presets = first == "gguf" and not stated.get("quant.layers")

    sizes: list[dict[str, Any]] = [{"max_mb": mb} for mb in max_mb or ()]
    sizes += [{"max_mb": _in_mb(gb)} for gb in max_gb or ()]
    sizes += [{"fit_gb": gb, "fit_context": context} for gb in fit or ()]
    for name in type or ():
        is_preset = name in PRESET_BITS and (takes_presets or name not in TYPES)
        if not is_preset and name not in TYPES:
            hint = suggest(name, [*PRESET_BITS, *TYPES])
            raise BitfoldError(f"--type {name} is neither a type nor a preset.{hint}")
        sizes.append({"preset" if is_preset else "type": name})
    if bits is not None and sizes:
        raise BitfoldError("--bits cannot go with --max-mb, --max-gb, --type or --fit")
    if context and not fit:
        raise BitfoldError("--context is the number of tokens that --fit leaves room for")
    flags = {
        "model.name": model,
        "export.formats": formats,
        "export.gguf_from": gguf_from,
        "export.mmproj": mmproj,
        "data.train": data[0] if len(data) == 1 else data or None,
        "calibrate.own_text": False if only_data else None,
    }
    runs, idle = [], []
    for size in sizes or [{} if bits is None else {"bits": bits}]:
        params = deepcopy(recipes)
        if size:  # It replaces a recipe's other ways of choosing the size.
            overlay(params, {"quant": dict.fromkeys(key for key in SIZE_KEYS if key != "bits")})
        typed = settings_from(flags | flatten(size, "quant."), set_param)
        idle.append(_drop_idle(overlay(params, deepcopy(typed))))
        runs.append(params)
    for key in flatten(typed):
        if all(key in reasons for reasons in idle):
            raise BitfoldError(f"{key} has no effect {idle[0][key]}. Leave it out.")
    return runs


def _in_mb(gb: float) -> float:
    return float(Decimal(str(gb)) * 1000)


def settings_from(flags: dict[str, Any], set_param: list[str]) -> dict[str, Any]:
    """Merge a command's flags and its -S assignments, laid out as params.yaml.

    `flags` are by dotted key, and None where they were not given.
    """
    chosen = {key: value for key, value in flags.items() if value is not None}
    for name, assigned in map(_assignment, set_param):
        for key, value in flatten(nested({name: assigned})).items():
            if chosen.setdefault(key, value) != value:
                raise BitfoldError(
                    f"-S sets {key} to {value}, but the command also gives {chosen[key]}"
                )
    return nested(chosen)


def _drop_idle(params: dict[str, Any]) -> dict[str, str]:
    """Remove the settings that have no effect, and return each with the reason."""
    idle = idle_settings(with_method(parse_params(params)))
    for key in idle:
        remove_key(params, key)
    return idle


def _assignment(text: str) -> tuple[str, Any]:
    """Parse KEY=VALUE in Hydra's grammar, as `dvc exp run -S` does."""
    if "=" not in text:
        raise BitfoldError(f"-S {text}: write key=value, such as train.steps=24")
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    advice = "Put a value with commas, brackets or accents in quotes: -S 'key=\"value\"'."
    try:
        override = OverridesParser.create().parse_override(text)
    except HydraException as error:
        raise BitfoldError(f"-S {text}: {first_line(error)}. {advice}") from None
    except RecursionError:
        raise BitfoldError(f"-S {text[:40]}: the value is nested too deeply") from None
    if override.is_sweep_override() or override.is_delete():
        raise BitfoldError(f"-S {text}: give one value, or a list in brackets. {advice}")
    return override.key_or_group, override.value()
