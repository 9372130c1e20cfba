"""Judging today's metrics against an earlier revision's."""

import math
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from bitfold.config.params import Tolerance
from bitfold.errors import BitfoldError
from bitfold.report.text import markdown_table

LOWER_IS_BETTER = ("*perplexity", "kl", "*loss", "*bytes", "bits_per_*", "max_*_error")
HIGHER_IS_BETTER = (
    *("acc*", "exact_match*", "f1*", "bleu*", "rouge*", "mcc"),
    *("top1_agreement", "contains_answer", "well_formed", "stopped", "score"),
)


@dataclass(frozen=True)
class Finding:
    key: str
    before: Any
    after: Any
    verdict: str
    failed: bool


def direction(key: str) -> int | None:
    """+1 if more is better, -1 if less is."""
    name = key.rpartition(".")[2]
    for sign, patterns in ((-1, LOWER_IS_BETTER), (1, HIGHER_IS_BETTER)):
        if not name.endswith("_stderr") and any(fnmatchcase(name, p) for p in patterns):
            return sign
    return None


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def judge(
    before: dict[str, Any], after: dict[str, Any], tolerances: dict[str, Tolerance]
) -> list[Finding]:
    """Both sides are flat, by keys such as perplexity.kl."""
    keys = list(dict.fromkeys([*before, *after]))
    # A task that only one side has is a new or a missing figure, not a changed protocol.
    measured = [{key.rpartition(".")[0] for key in side} for side in (before, after)]
    findings = []
    for key in keys:
        old, new = before.get(key), after.get(key)
        tolerance = next((t for p, t in tolerances.items() if fnmatchcase(key, p)), None)
        if isinstance(new, float) and not math.isfinite(new):
            findings.append(Finding(key, old, new, "not finite", True))
        elif ".protocol." in key:
            compared = all(key.partition(".protocol.")[0] in side for side in measured)
            if compared and old != new and not key.startswith("baseline."):
                findings.append(Finding(key, old, new, "protocol changed", True))
        elif old is not None and new is None and (tolerance or direction(key)):
            findings.append(Finding(key, old, new, "missing", True))
        elif tolerance and new is not None and not key.endswith("_stderr"):
            findings.append(_compare(key, old, new, tolerance))
    absent = [key for key in tolerances if "*" not in key and key not in keys]
    return findings + [Finding(key, None, None, "missing", True) for key in absent]


def _compare(key: str, old: Any, new: Any, tolerance: Tolerance) -> Finding:
    sign = {"lower": -1, "higher": 1}.get(tolerance.better or "") or direction(key)
    if sign is None:
        raise BitfoldError(f"gate.tolerances: say whether {key} is `better: lower` or `higher`")
    if not is_number(new):
        return Finding(key, old, new, "not a number", True)
    if not is_number(old):
        return Finding(key, old, new, "new", False)
    gain = sign * (new - old)
    allowed = tolerance.absolute + tolerance.relative * abs(old)
    # A change of exactly the tolerance passes, whatever the subtraction rounded to.
    if -gain > allowed and not math.isclose(-gain, allowed):
        return Finding(key, old, new, f"worse by more than {allowed:.3g}", True)
    verdict = "same" if gain == 0 else "better" if gain > 0 else "within tolerance"
    return Finding(key, old, new, verdict, False)


def gate_table(findings: list[Finding], revision: str) -> str:
    def show(value: Any) -> str:
        return "" if value is None else str(value)

    rows = [
        [f.key, show(f.before), show(f.after), f"FAIL: {f.verdict}" if f.failed else f.verdict]
        for f in sorted(findings, key=lambda finding: not finding.failed)
    ]
    return markdown_table(["Metric", revision, "Now", "Verdict"], rows)
