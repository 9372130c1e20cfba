"""Judging today's metrics against an earlier revision's."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from bitfold.config.params import GENERAL, GateParams, Tolerance
from bitfold.errors import BitfoldError
from bitfold.report.text import markdown_table

LOWER_IS_BETTER = ("*perplexity", "kl", "*loss", "*bytes", "bits_per_*", "max_*_error")
HIGHER_IS_BETTER = (
    *("acc*", "exact_match*", "f1*", "bleu*", "rouge*", "mcc"),
    *("top1_agreement", "contains_answer", "well_formed", "stopped", "ended", "score"),
)
# Defaults for the final model's figures that gate.tolerances does not name. The first match counts.
USUAL = {
    "perplexity.chat.ended": Tolerance(absolute=0.2),  # of a few answers, so it is noisy
    "perplexity.*perplexity": Tolerance(relative=0.03),
    "perplexity.*kl": Tolerance(relative=0.1, absolute=1e-6),
    "perplexity.*top1_agreement": Tolerance(absolute=0.03),
    "lm_eval.*perplexity": Tolerance(relative=0.25),  # of a few words, so it is noisy
    "answers.*": Tolerance(absolute=0.05),
    "ptq.bytes": Tolerance(),
    "export.*.bytes": Tolerance(relative=0.001),
    "export.*.max_weight_error": Tolerance(),
}
# Defaults for any other lm-eval figure: one for a share, and one for a figure on another scale.
SHARE, OTHER = Tolerance(absolute=0.08), Tolerance(relative=0.08)
# Keys with these parts help to explain the final model's figures, but do not measure that model.
ASIDES = ".tuned.", ".rounding."
# A model that learns is meant to leave the original. What rounding cost it is judged instead.
FROM_ORIGINAL = "perplexity.kl", "perplexity.top1_agreement"
FORGETTING = (
    "perplexity.chat.*",
    f"perplexity.extra.{GENERAL}.*",
    "perplexity.*kl",
    "perplexity.*top1_agreement",
)
ROUNDING = {
    "perplexity.rounding.kl": Tolerance(relative=0.25, absolute=0.01),
    "perplexity.rounding.top1_agreement": Tolerance(absolute=0.03),
}

# What to do about each kind of failure.
ADVICE = {
    "worse": "If that loss is meant, allow it in gate.tolerances.",
    "missing": "A figure is gone. Measure it again, or list it in gate.ignore.",
    "protocol changed": "Figures of two protocols do not compare. Put the setting back, or first "
    "commit the old model's figures under the new one.",
    "no direction": "Give that figure `better: lower` or `higher` in gate.tolerances.",
    "stale": "Run `dvc repro`.",
}


@dataclass(frozen=True)
class Finding:
    key: str
    before: Any
    after: Any
    verdict: str
    failed: bool


def direction(key: str) -> int | None:
    """Return +1 if more of a metric is better, -1 if less is, and None if that is not known."""
    name = key.rpartition(".")[2]
    for sign, patterns in ((-1, LOWER_IS_BETTER), (1, HIGHER_IS_BETTER)):
        if not name.endswith("_stderr") and any(fnmatchcase(name, p) for p in patterns):
            return sign
    return None


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _matching(tolerances: dict[str, Tolerance], key: str) -> Tolerance | None:
    for pattern, tolerance in tolerances.items():
        if fnmatchcase(key, pattern):
            return tolerance
    return None


def _tolerance(key: str, old: Any, gate: GateParams, has_learnt: bool) -> Tolerance | None:
    if key.endswith(("_stderr", ".lower_is_better")) or (has_learnt and key in FROM_ORIGINAL):
        return None
    if has_learnt and any(fnmatchcase(key, pattern) for pattern in FORGETTING):
        return gate.tolerances.get(key, ROUNDING.get(key))
    if any(aside in key for aside in ASIDES):  # Patterns apply only to the final model's figures.
        return gate.tolerances.get(key)
    if tolerance := _matching(gate.tolerances, key):
        return tolerance
    if direction(key) and (tolerance := _matching(USUAL, key)):
        return tolerance
    if key.startswith("lm_eval."):
        return SHARE if is_number(old) and abs(old) <= 1 else OTHER
    return None


def judge(before: dict[str, Any], after: dict[str, Any], gate: GateParams) -> list[Finding]:
    """Compare two revisions' metrics. Both are flat, with keys such as perplexity.kl."""
    keys = dict.fromkeys([*before, *after, *(key for key in gate.tolerances if "*" not in key)])
    # A task that only one side has is a new or a missing figure, not a changed protocol.
    measured = [{key.rpartition(".")[0] for key in side} for side in (before, after)]
    findings = []
    for key in keys:
        if any(fnmatchcase(key, pattern) for pattern in gate.ignore):
            continue
        old, new = (None if side.get(key) == {} else side.get(key) for side in (before, after))
        tolerance = _tolerance(key, old, gate, after.get("train.objective") == "ce")
        if isinstance(new, float) and not math.isfinite(new):
            findings.append(Finding(key, old, new, "not finite", True))
        elif ".protocol." in key:
            compared = all(key.partition(".protocol.")[0] in side for side in measured)
            if compared and old != new and not key.startswith("baseline."):
                findings.append(Finding(key, old, new, "protocol changed", True))
        elif key.endswith(".passes_vllm_rules"):
            if old and new is False:
                findings.append(Finding(key, old, new, "vLLM no longer loads it", True))
        elif tolerance and new is not None:
            findings.append(_compare(key, old, new, tolerance, _direction(key, after)))
        elif tolerance and (old is not None or not (key in before or key in after)):
            findings.append(Finding(key, old, new, "missing", True))
    return findings


def _direction(key: str, figures: dict[str, Any]) -> int | None:
    """Return the direction that lm-eval states for a metric, or else its `direction` by name."""
    task, _, name = key.rpartition(".")
    if (lower := figures.get(f"{task}.lower_is_better")) is None:
        return direction(key)
    return -1 if name in lower else 1


def _compare(key: str, old: Any, new: Any, tolerance: Tolerance, known: int | None) -> Finding:
    sign = {"lower": -1, "higher": 1}.get(tolerance.better or "") or known
    if sign is None and not key.startswith("lm_eval."):
        raise BitfoldError(f"gate.tolerances: say whether {key} is `better: lower` or `higher`")
    if not is_number(new):
        return Finding(key, old, new, "not a number", True)
    if not is_number(old):
        return Finding(key, old, new, "new", False)
    gain = sign * (new - old) if sign else -abs(new - old)
    allowed = tolerance.absolute + tolerance.relative * abs(old)
    # A change of exactly the tolerance passes, whatever the subtraction rounded to.
    if -gain > allowed and not math.isclose(-gain, allowed):
        verdict = "worse by" if sign else "no direction is known, and it moved by"
        return Finding(key, old, new, f"{verdict} more than {allowed:.3g}", True)
    verdict = "same" if gain == 0 else "better" if gain > 0 else "within tolerance"
    return Finding(key, old, new, verdict, False)


def advice(findings: Iterable[Finding]) -> list[str]:
    failed = [finding.verdict for finding in findings if finding.failed]
    return [text for kind, text in ADVICE.items() if any(v.startswith(kind) for v in failed)]


def gate_table(findings: list[Finding], revision: str) -> str:
    def show(value: Any) -> str:
        return "" if value is None else str(value)

    rows = [
        [f.key, show(f.before), show(f.after), f"FAIL: {f.verdict}" if f.failed else f.verdict]
        for f in sorted(findings, key=lambda finding: not finding.failed)
    ]
    return markdown_table(["Metric", revision, "Now", "Verdict"], rows)
