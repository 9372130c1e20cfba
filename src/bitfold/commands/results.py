"""bitfold summary, generate and gate, which look at a project's last run."""

import io
import json
import sys
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

from bitfold.checkpoint.manifest import MANIFEST, read_manifest
from bitfold.commands.tools import git
from bitfold.config.params import Params
from bitfold.config.reading import flatten, read_params
from bitfold.console import notice
from bitfold.errors import BitfoldError
from bitfold.machine import prepare_process
from bitfold.models.hub import load_tokenizer
from bitfold.report.gate import Finding, advice, gate_table, judge
from bitfold.report.summary import SUMMARIZED
from bitfold.report.text import printable
from bitfold.report.verdict import summary_text
from bitfold.run.lock import LOCK, stale_stages
from bitfold.run.workspace import Workspace


def summary() -> None:
    workspace = Workspace.of_project()
    metrics = workspace.read_metrics(*SUMMARIZED)
    print(f"{summary_text(metrics)}\n")
    for name in metrics["export"]:
        print(f"Model:  {workspace.folder('export') / name.replace('_', '-')}")
    print(f"Report: {workspace.report_file}")


def generate(prompt: str, max_new_tokens: int, chat: bool) -> None:
    workspace = Workspace.of_project()
    if not (workspace.folder("ptq") / MANIFEST).is_file():
        raise BitfoldError("there is no final model here. Run `dvc repro`, or `dvc pull`.")
    if not prompt.strip():
        raise BitfoldError("the prompt is empty")
    prepare_process()

    from bitfold.data.encoding import Encoder
    from bitfold.evaluation import answers
    from bitfold.run.evaluating import open_final

    ref = read_manifest(workspace.folder("ptq")).model
    tokenizer = load_tokenizer(ref)
    if chat and not tokenizer.chat_template:
        raise BitfoldError(f"--chat: {ref.name} has no chat template")
    model = open_final(ref, workspace)
    encoder = Encoder(tokenizer, ref.add_bos, model.config.is_encoder_decoder)
    ids = encoder.asked(prompt) if chat else encoder.prompt(prompt)
    ((text, _),) = answers.generate(model, tokenizer, [ids], max_new_tokens)
    print(printable(text))
    if not text.strip():
        hint = " It is a chat model: try --chat." if tokenizer.chat_template and not chat else ""
        notice(f"the model ended its text at once.{hint}")


def gate(revision: str, trust_metrics: bool) -> None:
    workspace = Workspace.of_project()
    params = read_params(workspace.params_file)
    folder = workspace.metrics_folder
    try:
        commit = git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}").strip()
    except BitfoldError:
        raise BitfoldError(
            f"git knows no revision {revision} here. In CI, fetch it first."
        ) from None
    listed = git("ls-tree", "-z", "--name-only", commit, f"{folder}/").split("\0")
    before = {path: git("show", f"{commit}:./{path}") for path in listed if path.endswith(".json")}
    if not before:
        raise BitfoldError(f"{revision} has no {folder}/ to compare with")
    after = {str(path): path.read_text(encoding="utf-8") for path in sorted(folder.glob("*.json"))}

    findings = judge(_figures(before), _figures(after), params.gate)
    if not trust_metrics:
        findings += _stale(params, workspace)
    print(gate_table(findings, revision))
    if failures := sum(finding.failed for finding in findings):
        summary = f"\n{failures} of {len(findings)} checks failed against {revision}."
        sys.exit("\n".join([summary, *advice(findings)]))


def _stale(params: Params, workspace: Workspace) -> list[Finding]:
    if not any(
        path.exists() for path in (Path("dvc.yaml"), Path(LOCK), workspace.folder("resolve"))
    ):
        notice("this is no project, so nothing says whether the metrics are current")
        return []
    prepare_process()
    try:
        with redirect_stderr(io.StringIO()):  # The notices are about a run, and none follows.
            stale = list(stale_stages(params, workspace))
    except BitfoldError as error:
        raise BitfoldError(
            f"cannot tell whether the metrics are current: {error}\nTo compare them as they are, "
            "add --trust-metrics."
        ) from None
    return [Finding(stage, None, None, f"stale: {why}", True) for stage, why in stale]


def _figures(texts: dict[str, str]) -> dict[str, Any]:
    stages = {}
    for path, text in texts.items():
        try:
            stages[Path(path).stem] = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise BitfoldError(f"{path} is not valid JSON: {error}") from None
    return flatten(stages)
