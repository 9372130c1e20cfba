"""bitfold use"""

import io
from pathlib import Path

from ruamel.yaml import YAML

from bitfold.commands.template import find_recipe, recipes
from bitfold.config.reading import PARAMS, flatten, overlay, parse_params, read_yaml
from bitfold.files import write_text
from bitfold.report.text import plain_table


def run(name: str | None) -> None:
    if name is None:
        print(plain_table(["Recipe", ""], [[n, _purpose(path)] for n, path in recipes().items()]))
        return
    for key, value in write_recipe(find_recipe(name), PARAMS).items():
        print(f"{key}: {value}")


def _purpose(recipe: Path) -> str:
    first = recipe.read_text(encoding="utf-8-sig").partition("\n")[0]
    return first.lstrip("# ") if first.startswith("#") else ""


def write_recipe(recipe: Path, params: Path) -> dict[str, object]:
    """Lay a recipe over a parameter file, keeping its comments. Return what changed."""
    changes, before = read_yaml(recipe), flatten(read_yaml(params))
    parse_params(overlay(read_yaml(params), changes), f"{params} with {recipe.stem}")

    editor = YAML()
    editor.width, editor.default_flow_style = 4096, None
    editor.representer.add_representer(
        type(None), lambda dumper, _: dumper.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    out = io.StringIO()
    editor.dump(overlay(editor.load(params.read_bytes()) or {}, changes), out)
    write_text(params, out.getvalue())
    return {key: value for key, value in flatten(changes).items() if before.get(key, ...) != value}
