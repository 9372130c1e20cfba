"""One entry point a stage. Run them as modules: as scripts, two would shadow their namesakes."""

import sys
from importlib.util import find_spec
from pathlib import Path

# `dvc exp run --temp` works in a copy, but an editable install points at the workspace.
_SOURCES = Path(__file__).resolve().parents[1] / "src"
if (_SOURCES / "bitfold").is_dir():
    sys.path.insert(0, str(_SOURCES))

# dvc runs whichever `python` is first on the path, not the one that it was installed in.
if not (find_spec("bitfold") and find_spec("lm_eval")):
    sys.exit(f"error: {sys.executable} lacks bitfold's packages. Activate their environment first.")
