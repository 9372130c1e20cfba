"""A fingerprint of the code behind a stage, so that an edit or an upgrade makes it stale."""

import hashlib
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import grimp

SOURCES = Path(__file__).parents[3]
# These import by name, from a table, so they may reach anything in their package.
LOADERS = ("bitfold.formats.grid", "bitfold.methods.prepared", "bitfold.export.table")
# It imports torch only to store tensors, for callers that import torch themselves.
STORE = "bitfold.store"
# By the module that we import: the libraries whose version can change a result.
LIBRARIES = {
    "transformers": ("transformers", "tokenizers"),
    "compressed_tensors": ("compressed-tensors",),
    **{name: (name,) for name in ("torch", "numpy", "peft", "bitsandbytes", "accelerate")},
    **{name: (name,) for name in ("gguf", "datasets", "lm_eval")},
}


version = cache(metadata.version)  # What a process has imported does not change.


@cache
def _graph() -> grimp.ImportGraph:
    return grimp.build_graph("bitfold", include_external_packages=True, cache_dir=None)


@cache
def reachable(module: str, unused: tuple[str, ...] = ()) -> frozenset[str]:
    """Return the modules and libraries that a module can import, other than through `unused`."""
    reached, waiting = set(), {module}
    while waiting:
        reached.add(current := waiting.pop())
        imported = _graph().find_modules_directly_imported_by(current)
        waiting |= imported - {"torch"} if current == STORE else imported
        if current in LOADERS:
            waiting |= _graph().find_descendants(current.rpartition(".")[0])
        waiting -= {*reached, *unused}
    return frozenset(reached)


def differs_from(sources: Path) -> bool:
    """Return whether a folder has another bitfold than the one that is running."""

    def texts(root: Path) -> dict[Path, bytes]:
        return {f.relative_to(root): f.read_bytes() for f in (root / "bitfold").rglob("*.py")}

    return (sources / "bitfold").is_dir() and texts(sources) != texts(SOURCES)


def library_versions(module: str, unused: tuple[str, ...] = ()) -> dict[str, str]:
    """Return versions without a label such as +cpu, so that all machines share results."""
    versions = {}
    for imported in sorted(reachable(module, unused) & LIBRARIES.keys()):
        for name in LIBRARIES[imported]:
            with suppress(metadata.PackageNotFoundError):  # an optional one
                versions[name] = version(name).partition("+")[0]
    return versions


@cache
def code_fingerprint(module: str, unused: tuple[str, ...] = ()) -> str:
    digest = hashlib.sha256()
    for name in sorted(n for n in reachable(module, unused) if n.split(".")[0] == "bitfold"):
        path = SOURCES.joinpath(*name.split("."))
        file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
        digest.update(file.read_text(encoding="utf-8").encode() + b"\0")
    return digest.hexdigest()[:16]
