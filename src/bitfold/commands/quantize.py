"""bitfold quantize"""

import sys
from collections.abc import Container
from copy import deepcopy
from pathlib import Path
from typing import Any

from bitfold.commands.project import find_recipe
from bitfold.config.jobs import ModelJob
from bitfold.config.reading import flatten, nested, overlay, parse_params, read_yaml, remove_key
from bitfold.errors import BitfoldError, first_line
from bitfold.machine import prepare_process
from bitfold.plan.checks import idle_settings
from bitfold.plan.defaults import with_method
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
    only_data: bool,
    gguf_from: str | None,
    mmproj: str | None,
    set_param: list[str],
    overwrite: bool,
) -> None:
    """Run the whole pipeline. Recipes apply first, in their order, and options override them."""
    params: dict[str, Any] = {}
    for name in recipe:
        overlay(params, read_yaml(find_recipe(name)))
    if (bits, type, max_mb) != (None, None, None):
        # Each of these options replaces a recipe's other ways of choosing the size.
        overlay(params, {"quant": {"type": None, "target_bits": None, "max_mb": None}})
    flags = {
        "model.name": model,
        "export.formats": format
        or (["gguf"] if (gguf_from or mmproj) and "export" not in params else None),
        "export.gguf_from": gguf_from,
        "export.mmproj": mmproj,
        "quant.bits": bits,
        "quant.type": type,
        "quant.max_mb": max_mb,
        "data.train": data[0] if len(data) == 1 else data or None,
        "calibrate.own_text": False if only_data else None,
    }
    typed = settings_from(flags, set_param)
    _drop_idle(overlay(params, deepcopy(typed)), flatten(typed))
    samples = flatten(typed).get("calibrate.samples")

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
        metrics = one_process.quantize(model, output, params, before_stage, overwrite)
    except KeyboardInterrupt:
        sys.exit("error: interrupted. Run the same command again to go on.")
    print(f"\n{summary_table(metrics)}\n")
    print(f"Model:  {output}\nReport: {output / one_process.REPORT}")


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


def _drop_idle(params: dict[str, Any], typed: Container[str]) -> None:
    """Remove a recipe's settings that have no effect, and refuse any such that the user typed."""
    for key, reason in idle_settings(with_method(parse_params(params))).items():
        if key in typed:
            raise BitfoldError(f"{key} has no effect {reason}. Leave it out.")
        remove_key(params, key)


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
