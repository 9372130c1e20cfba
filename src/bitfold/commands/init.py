"""bitfold init"""

import shlex
import shutil
from pathlib import Path

from bitfold.commands.template import TEMPLATE, find_recipe
from bitfold.commands.tools import dvc, git
from bitfold.commands.use import write_recipe
from bitfold.console import notice
from bitfold.errors import BitfoldError, some

COPIED = ("dvc.yaml", "params.yaml", "stages")
IGNORED = {
    ".gitignore": ["/artifacts/", "/dvc_plots/", "__pycache__/"],
    ".dvcignore": ["__pycache__/"],
}


def run(folder: Path, recipe: str | None) -> None:
    chosen = find_recipe(recipe) if recipe else None
    if folder.exists() and not folder.is_dir():
        raise BitfoldError(f"{folder} is a file")
    if taken := [name for name in (*COPIED, "dvc.lock", "artifacts") if (folder / name).exists()]:
        raise BitfoldError(f"{folder} already has {some(taken)}. Choose another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        top, is_new = Path(git("rev-parse", "--show-toplevel", folder=folder).strip()), False
    except BitfoldError:
        git("init", folder=folder)
        top, is_new = folder, True

    shutil.copytree(
        TEMPLATE / "stages", folder / "stages", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("dvc.yaml", "params.yaml"):
        shutil.copyfile(TEMPLATE / name, folder / name)
    if chosen:
        write_recipe(chosen, folder / "params.yaml")
    if not (folder / ".dvc").is_dir():
        dvc("init", *["--subdir"] * (not top.samefile(folder)), folder=folder)
    for name, patterns in IGNORED.items():
        with (folder / name).open("a", encoding="utf-8") as file:
            file.write("\n" * bool(file.tell()) + "\n".join(patterns) + "\n")

    # Experiments see only what git tracks, and need a commit to stand on.
    git("add", "--", *COPIED, *IGNORED, ".dvc", folder=folder)
    if is_new:
        try:
            git("commit", "-m", "Start a bitfold project", folder=folder)
        except BitfoldError:
            notice("git could not commit (is user.name set?). `dvc exp run` needs one commit.")
    else:
        notice("the new files are staged in your repository. Commit them when you are ready.")
    print(f"Next: cd {shlex.quote(str(folder))} && dvc repro && bitfold summary")
