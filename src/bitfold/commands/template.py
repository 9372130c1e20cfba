"""The pipeline's own files, and the recipes among them."""

from pathlib import Path

from bitfold.errors import BitfoldError, suggest

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries them inside the package; a checkout has them at its top.
TEMPLATE = _PACKAGE / "template" if (_PACKAGE / "template").is_dir() else _PACKAGE.parents[1]


def recipes() -> dict[str, Path]:
    """bitfold's own, and those in the project's recipes/, which come first."""
    folders = (TEMPLATE / "recipes", Path("recipes"))
    return {path.stem: path for folder in folders for path in sorted(folder.glob("*.yaml"))}


def find_recipe(name: str) -> Path:
    known = recipes()
    if name not in known:
        raise BitfoldError(
            f"there is no recipe {name}.{suggest(name, known)} `bitfold use` lists them."
        )
    return known[name]
