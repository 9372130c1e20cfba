"""One entry point a stage. Run them as modules: as scripts, two would shadow their namesakes."""

import sys
from pathlib import Path

# `dvc exp run --temp` works in a copy, but an editable install points at the workspace.
_SOURCES = Path(__file__).resolve().parents[1] / "src"
if (_SOURCES / "bitfold").is_dir():
    sys.path.insert(0, str(_SOURCES))
