"""bitfold gate"""

import json
import sys
from pathlib import Path
from typing import Any

from bitfold.commands.tools import git
from bitfold.config.reading import flatten, read_params
from bitfold.errors import BitfoldError
from bitfold.files import METRICS
from bitfold.report.gate import gate_table, judge


def run(revision: str) -> None:
    tolerances = read_params().gate.tolerances
    try:
        commit = git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}").strip()
    except BitfoldError:
        raise BitfoldError(
            f"git knows no revision {revision} here. In CI, fetch it first."
        ) from None
    listed = git("ls-tree", "-z", "--name-only", commit, f"{METRICS}/").split("\0")
    before = {path: git("show", f"{commit}:./{path}") for path in listed if path.endswith(".json")}
    if not before:
        raise BitfoldError(f"{revision} has no {METRICS}/ to compare with")
    after = {str(path): path.read_text(encoding="utf-8") for path in sorted(METRICS.glob("*.json"))}

    findings = judge(_figures(before), _figures(after), tolerances)
    print(gate_table(findings, revision))
    if failures := sum(finding.failed for finding in findings):
        sys.exit(f"\n{failures} of {len(findings)} checks failed against {revision}")


def _figures(texts: dict[str, str]) -> dict[str, Any]:
    stages = {}
    for path, text in texts.items():
        try:
            stages[Path(path).stem] = json.loads(text)
        except ValueError as error:
            raise BitfoldError(f"{path} is not valid JSON: {error}") from None
    return flatten(stages)
