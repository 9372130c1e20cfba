"""The GitHub workflow of a new project, and the copy of bitfold that it installs."""

import json
import platform
import re
import zipfile
from importlib import metadata
from pathlib import Path

from bitfold.errors import BitfoldError
from bitfold.files import write_text
from bitfold.run.resolve.code import LIBRARIES, SOURCES
from bitfold.run.workspace import TEMPLATE

PACKAGE = SOURCES / "bitfold"
REQUIREMENTS, VENDOR = "requirements-bitfold.txt", "vendor"
TEMPLATE_FILES = "dvc.yaml", "params.yaml", "stages", "recipes"
WHEEL = "Wheel-Version: 1.0\nGenerator: bitfold\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def workflow_file(project: Path, repository: Path) -> Path:
    """GitHub reads workflows only at a repository's top, so each project's has its own name."""
    inside = project.resolve().relative_to(repository.resolve())
    if "${{" in str(inside):
        raise BitfoldError(f"GitHub would read a part of {inside} as code. Choose another name.")
    name = re.sub(r"\W+", "-", f"bitfold {inside}", flags=re.A).strip("-")
    return repository.resolve() / ".github/workflows" / f"{name}.yml"


def write_workflow(project: Path, repository: Path) -> list[Path]:
    """Return the files that were written."""
    inside = project.resolve().relative_to(repository.resolve()).as_posix()
    values = {"PROJECT": inside, "PYTHON": platform.python_version()}
    text = Path(__file__).with_suffix(".yml").read_text("utf-8")
    workflow = workflow_file(project, repository)
    write_text(workflow, re.sub(r"\b(PROJECT|PYTHON)\b", lambda m: json.dumps(values[m[0]]), text))

    wheel = _write_wheel(project / VENDOR)
    installed = {
        found.name.lower().replace("_", "-"): found.version for found in metadata.distributions()
    }
    names = sorted({name.replace("_", "-") for names in LIBRARIES.values() for name in names})
    pins = [f"{name}=={installed[name].partition('+')[0]}" for name in names if name in installed]
    lines = [
        "# What the workflow installs: the versions that made this project.",
        f"./{VENDOR}/{wheel.name}",
        *pins,
    ]
    write_text(project / REQUIREMENTS, "\n".join(lines) + "\n")
    return [workflow, wheel.resolve(), (project / REQUIREMENTS).resolve()]


def _write_wheel(folder: Path) -> Path:
    """Pack the bitfold that is running. It may have come from a folder that CI cannot reach."""
    installed = metadata.distribution("bitfold")
    name = f"bitfold-{installed.version}"
    code = (
        file for file in PACKAGE.rglob("*") if file.is_file() and "__pycache__" not in file.parts
    )
    files = {f"bitfold/{file.relative_to(PACKAGE).as_posix()}": file for file in sorted(code)}
    for path in (TEMPLATE / part for part in TEMPLATE_FILES):
        for file in [path] if path.is_file() else path.glob("*.*"):
            files[f"bitfold/template/{file.relative_to(TEMPLATE).as_posix()}"] = file
    texts = {part: installed.read_text(part) or "" for part in ("METADATA", "entry_points.txt")}
    texts |= {"WHEEL": WHEEL}
    listed = [*files, *(f"{name}.dist-info/{part}" for part in (*texts, "RECORD"))]
    texts["RECORD"] = "".join(f"{path},,\n" for path in listed)

    folder.mkdir(exist_ok=True)
    wheel = folder / f"{name}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for member, file in files.items():
            archive.write(file, member)
        for part, text in texts.items():
            archive.writestr(f"{name}.dist-info/{part}", text)
    return wheel
