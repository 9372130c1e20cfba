"""bitfold init and bitfold use, and the recipes."""

import io
import shlex
import shutil
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from bitfold.commands.tools import dvc, git
from bitfold.commands.workflow import REQUIREMENTS, workflow_file, write_workflow
from bitfold.config.params import Params
from bitfold.config.reading import flatten, overlay, parse_params, read_yaml
from bitfold.console import notice
from bitfold.errors import BitfoldError, some, suggest
from bitfold.files import write_text
from bitfold.report.text import plain_table
from bitfold.run.runner import STAGES
from bitfold.run.workspace import TEMPLATE, Workspace

COPIED = ("dvc.yaml", "params.yaml", "stages")
CURVES = ("metrics/train_loss.csv", "metrics/validation_loss.csv")
IGNORED = {
    ".gitignore": ["/artifacts/", "/dvc_plots/", "__pycache__/"],
    ".dvcignore": ["__pycache__/"],
}


def init(folder: Path, recipe: str | None) -> None:
    chosen = find_recipe(recipe) if recipe else None
    if folder.exists() and not folder.is_dir():
        raise BitfoldError(f"{folder} is a file")
    metrics = [f"metrics/{stage}.json" for stage in STAGES]
    written = *COPIED, "dvc.lock", "artifacts", REQUIREMENTS, *metrics, *CURVES
    if taken := [name for name in written if (folder / name).exists()]:
        raise BitfoldError(f"{folder} already has {some(taken)}. Choose another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        top = Path(git("rev-parse", "--show-toplevel", folder=folder).strip())
        is_new = False
    except BitfoldError:
        git("init", folder=folder)
        top = folder
        is_new = True
    if (workflow := workflow_file(folder, top)).exists():
        raise BitfoldError(f"{workflow} exists already. Move it away, or choose another folder.")

    shutil.copytree(
        TEMPLATE / "stages", folder / "stages", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("dvc.yaml", "params.yaml"):
        shutil.copyfile(TEMPLATE / name, folder / name)
    write_defaults(folder / "params.yaml")
    if chosen:
        write_recipe(chosen, folder / "params.yaml")
    if not (folder / ".dvc").is_dir():
        options = [] if top.samefile(folder) else ["--subdir"]
        dvc("init", *options, folder=folder)
        dvc("config", "core.analytics", "false", folder=folder)
    for name, patterns in IGNORED.items():
        with (folder / name).open("a", encoding="utf-8") as file:
            if file.tell():  # The file's last line may lack its newline.
                file.write("\n")
            file.write("\n".join(patterns) + "\n")

    # Experiments see only what git tracks, and need a commit to stand on.
    for_ci = map(str, write_workflow(folder, top))
    git("add", "--", *COPIED, *IGNORED, ".dvc", folder=folder)
    git("add", "--force", "--", *for_ci, folder=folder)  # Repositories often ignore wheels.
    if is_new:
        try:
            git("commit", "-m", "Start a bitfold project", folder=folder)
        except BitfoldError:
            notice("git could not commit (is user.name set?). `dvc exp run` needs one commit.")
    else:
        notice("the new files are staged in your repository. Commit them when you are ready.")
    print(f"Next: cd {shlex.quote(str(folder))} && dvc repro && bitfold summary")


def write_defaults(params: Path) -> None:
    """Take the checkout's example out of its parameter file."""

    def changed(stated: dict[str, Any], usual: dict[str, Any]) -> dict[str, Any]:
        parts = {k: changed(v, usual[k]) for k, v in stated.items() if isinstance(v, dict)}
        values = {k: usual[k] for k in stated if k not in parts and stated[k] != usual[k]}
        return values | {key: part for key, part in parts.items() if part}

    _write_changes(changed(read_yaml(params), Params().model_dump()), params)


def use(name: str | None) -> None:
    if name is None:
        print(plain_table(["Recipe", ""], [[n, _purpose(path)] for n, path in recipes().items()]))
        return
    for key, value in write_recipe(find_recipe(name), Workspace.of_project().params_file).items():
        print(f"{key}: {value}")


def _purpose(recipe: Path) -> str:
    first = recipe.read_text(encoding="utf-8-sig").partition("\n")[0]
    return first.lstrip("# ") if first.startswith("#") else ""


def write_recipe(recipe: Path, params: Path) -> dict[str, object]:
    """Lay a recipe over a parameter file, keeping its comments. Return what changed."""
    changes = read_yaml(recipe)
    before = flatten(read_yaml(params))
    parse_params(overlay(read_yaml(params), changes), f"{params} with {recipe.stem}")

    _write_changes(changes, params)
    return {key: value for key, value in flatten(changes).items() if before.get(key, ...) != value}


def _write_changes(changes: dict[str, Any], params: Path) -> None:
    editor = YAML()
    editor.width = 4096
    editor.default_flow_style = None
    editor.representer.add_representer(
        type(None), lambda dumper, _: dumper.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    out = io.StringIO()
    editor.dump(overlay(editor.load(params.read_bytes()) or {}, changes), out)
    write_text(params, out.getvalue())


def recipes() -> dict[str, Path]:
    """Return the recipes by name. One in the project's recipes/ overrides a built-in one."""
    folders = (TEMPLATE / "recipes", Path("recipes"))
    return {path.stem: path for folder in folders for path in sorted(folder.glob("*.yaml"))}


def find_recipe(name: str) -> Path:
    known = recipes()
    if name not in known:
        raise BitfoldError(
            f"there is no recipe {name}.{suggest(name, known)} `bitfold use` lists them."
        )
    return known[name]
