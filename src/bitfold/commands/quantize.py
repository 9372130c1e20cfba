"""bitfold quantize"""

import sys
from pathlib import Path
from typing import Any

from bitfold.commands.project import find_recipe
from bitfold.config.jobs import ModelJob
from bitfold.config.reading import flatten, nested, overlay, read_yaml
from bitfold.errors import BitfoldError, first_line
from bitfold.machine import prepare_process
from bitfold.report.summary import summary_table
from bitfold.run import quantize as one_process
from bitfold.run.runner import read_job
from bitfold.run.workspace import Workspace


def quantize(
    model: str,
    output: Path,
    recipe: list[str],
    format: list[str],
    bits: float | None,
    type: str | None,
    max_mb: float | None,
    data: list[str],
    set_param: list[str],
) -> None:
    """Recipes come first, in their order, and the options go over them."""
    params: dict[str, Any] = {}
    for name in recipe:
        overlay(params, read_yaml(find_recipe(name)))
    if (bits, type, max_mb) != (
        None,
        None,
        None,
    ):  # Each takes the place of a recipe's other choices.
        overlay(params, {"quant": {"type": None, "target_bits": None, "max_mb": None}})
    flags = {
        "model.name": model,
        "export.formats": format or None,
        "quant.bits": bits,
        "quant.type": type,
        "quant.max_mb": max_mb,
        "data.train": data[0] if len(data) == 1 else data or None,
    }
    overlay(params, settings_from(flags, set_param))
    prepare_process()
    try:
        metrics = one_process.quantize(model, output, params, _tune_memory)
    except KeyboardInterrupt:
        sys.exit("error: interrupted. Run the same command again to go on.")
    print(f"\n{summary_table(metrics)}\n")
    print(f"Model:  {output}\nReport: {output / one_process.REPORT}")


def settings_from(flags: dict[str, Any], set_param: list[str]) -> dict[str, Any]:
    """Laid out as params.yaml. `flags` are by key, and None where they were not given."""
    chosen = {key: value for key, value in flags.items() if value is not None}
    for key, value in flatten(nested(dict(map(_assignment, set_param)))).items():
        if chosen.setdefault(key, value) != value:
            raise BitfoldError(
                f"-S sets {key} to {value}, but the command also gives {chosen[key]}"
            )
    return nested(chosen)


def _tune_memory(stage: str, workspace: Workspace) -> None:
    """The model's size is known only after resolve."""
    if isinstance(job := read_job(stage, workspace), ModelJob):
        prepare_process(job.model.weights)


def _assignment(text: str) -> tuple[str, Any]:
    """As `dvc exp run -S` reads it, which is in Hydra's grammar."""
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
