"""A fingerprint of the code behind a stage, so that an edit or an upgrade makes it stale."""

import hashlib
import re
from functools import cache
from pathlib import Path

SOURCES = Path(__file__).parents[2]
# Ruff keeps imports absolute, and a test checks this pattern against a real import graph.
IMPORT = re.compile(r"^\s*from (bitfold[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


def _file(module: str) -> Path | None:
    path = SOURCES.joinpath(*module.split(".")).with_suffix(".py")
    return path if path.is_file() else None


@cache
def _source(module: str) -> str:
    path = _file(module)
    return path.read_text(encoding="utf-8") if path else ""


def reachable(module: str) -> set[str]:
    """The modules of ours that a module can import, lazily or not, and itself."""
    found, waiting = set(), [module]
    while waiting:
        current = waiting.pop()
        if current not in found and _file(current):
            found.add(current)
            for origin, names in IMPORT.findall(_source(current)):
                waiting += [origin, *(f"{origin}.{name}" for name in re.findall(r"\w+", names))]
    return found


def code_fingerprint(*modules: str) -> str:
    sources = (_source(name) for name in sorted(set().union(*map(reachable, modules))))
    return hashlib.sha256("\0".join(sources).encode()).hexdigest()[:16]
