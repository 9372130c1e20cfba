"""Judging a run that tunes: its held-out rows, its verdict, its gate and its workflow."""

import os
import shutil
import subprocess
from contextlib import chdir

import pytest
import torch
import yaml

from benchmarks.project import Project
from bitfold.commands.main import main
from bitfold.config.params import GateParams, Params, Tolerance
from bitfold.config.reading import flatten, read_params
from bitfold.data.store import TokenRows
from bitfold.errors import BitfoldError
from bitfold.files import write_json_lines
from bitfold.models.load import load_folder
from bitfold.report.gate import judge
from tests.test_dvc import Shell

TUNING = {
    "train": {"method": "lora", "steps": None, "lr": 0.01},
    "data": {"test": None, "seq_len": None},
}


@pytest.fixture
def chats(tmp_path):
    def chat(n):
        turns = ("user", f"Order {n}?"), ("assistant", f"Your order {n % 7} is on its way.")
        return {"messages": [{"role": role, "content": text} for role, text in turns]}

    write_json_lines(tmp_path / "chats.jsonl", map(chat, range(160)))
    return {"data.train": str(tmp_path / "chats.jsonl")}


def rows_of(project, name):
    return [
        tuple(ids) for ids, _ in TokenRows(project.artifact(f"tokenize/{name}.arrow")).first(None)
    ]


def said(project, capsys):
    capsys.readouterr()
    with chdir(project.folder):
        main(["summary"])
    return capsys.readouterr().out


def test_tuning_learns_all_rows_but_those_that_it_is_judged_on(project, chats, capsys):
    project.run(TUNING | chats)
    train, validation, test = (rows_of(project, n) for n in ("train", "validation", "test/test"))
    assert (len(test), len({*train, *validation, *test})) == (32, 160)
    assert project.metrics("train")["steps"] == -(-len(train) // 4)

    model, loss, count = load_folder(project.artifact("export/compressed-tensors"), False), 0, 0
    for ids, labels in TokenRows(project.artifact("tokenize/test/test.arrow")).first(None):
        scored = sum(label >= 0 for label in labels[1:])
        loss += scored * model(torch.tensor([ids]), labels=torch.tensor([labels])).loss
        count += scored
    expected = float((loss / count).exp())
    assert project.metrics("perplexity")["perplexity"] == pytest.approx(expected, rel=1e-3)

    summary = said(project, capsys)
    assert "Tuning helped: on 32 held-out rows of chats.jsonl" in summary
    rounding = project.metrics("perplexity")["rounding"]["perplexity_change"]
    assert "lower (± " in summary and f"rounding then {abs(rounding):.1%}" in summary
    assert "Tuned, in float" in summary and "Perplexity on general text" in summary
    assert "Order" not in project.artifact("report/public.html").read_text()
    assert rows_of(project.run(TUNING | chats | {"seed": 1}, "tokenize"), "test/test") == test


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_the_end_of_a_text_is_held_out(new_project, family):
    project = new_project(family).run({"train.method": "lora", "data.test": None}, "perplexity")
    held = project.metrics("tokenize")["test"]
    assert held["held_out"] == project.metrics("perplexity")["protocol"]["windows"] >= 32
    assert held["held_out"] + len(rows_of(project, "train")) + len(
        rows_of(project, "validation")
    ) == -(-project.metrics("tokenize")["train"]["tokens"] // 32)


def test_held_out_questions_are_asked(project):
    data = {"train": "builtin:coin-flip", "rows": list(range(40)), "test": None, "seq_len": 256}
    project.run({"train.method": "lora", "data": data, "answers.limit": None}, "answers")
    assert project.metrics("answers")["questions"] == 10


def test_too_few_rows_to_judge_on_are_refused(project, chats):
    with pytest.raises(BitfoldError, match=r"3 rows.*set data\.test"):
        project.run(TUNING | chats | {"data.rows": [0, 1, 2]}, "tokenize")


def test_a_test_that_was_trained_on_earns_no_claim(project, chats, capsys):
    project.run(TUNING | chats | {"data.test": chats["data.train"]})
    card = project.artifact("export/compressed-tensors/README.md").read_text()
    for text in card, said(project, capsys):
        assert "100% of the test is also in the training data" in text
        assert "helped" not in text and "lower" not in text


def test_the_gate_judges_the_held_out_loss_and_the_rounding(project, chats):
    def figures(lr, **more):
        project.run(TUNING | chats | {"train.lr": lr} | more, "perplexity")
        return flatten(project.workspace.read_metrics("train", "perplexity"))

    def failed(before, after, **tolerances):
        gate = GateParams(tolerances={"perplexity.kl": Tolerance(relative=0.1)} | tolerances)
        return {finding.key for finding in judge(before, after, gate) if finding.failed}

    slow, better = figures(1e-3), figures(1e-2)
    assert better["perplexity.kl"] > 2 * slow["perplexity.kl"]
    assert not failed(slow, better)
    assert "perplexity.perplexity" in failed(better, slow)
    assert "perplexity.rounding.kl" in failed(better, figures(1e-2, **{"quant.bits": 2}))
    forgetting = "perplexity.extra.general.kl"
    assert failed(slow, better, **{forgetting: Tolerance()}) == {forgetting}


@pytest.mark.slow
def test_a_new_projects_workflow_installs_runs_and_posts(tmp_path, small):
    main(["init", str(folder := tmp_path / "my project")])
    assert read_params(folder / "params.yaml") == Params()
    workflow, run = folder / ".github/workflows/bitfold.yml", Shell(folder)
    if shutil.which("actionlint"):
        subprocess.run(["actionlint", workflow], check=True)
    assert not run("git", "status", "--porcelain")
    run.set(small() | {"train.method": "none"})
    earlier = Project(tmp_path / "earlier", small() | {"train.method": "none"}).run()
    shutil.copytree(earlier.folder / "metrics", folder / "metrics")
    run.commit()
    base = run("git", "rev-parse", "HEAD").strip()
    run.set({"quant.bits": 2})
    run.commit()

    run("git", "clone", ".", clone := tmp_path / "clone")
    (tools := tmp_path / "tools").mkdir()
    (tools / "gh").write_text(f'#!/bin/sh\ncp "$5" "{tmp_path}/posted"\n')
    (tools / "gh").chmod(0o755)
    # The libraries are here already, so that only the project's own wheel is installed.
    pip = {"PIP_NO_DEPS": "1", "PIP_NO_INDEX": "1", "PIP_TARGET": str(tmp_path / "site")}
    path = os.pathsep.join([str(tools), str(tmp_path / "site/bin"), run.environment["PATH"]])
    environment = run.environment | pip | {"PATH": path, "PYTHONPATH": str(tmp_path / "site")}
    environment |= {"BASE": base, "NUMBER": "1", "RUNNER_TEMP": str(tmp_path)}
    environment |= {"GITHUB_STEP_SUMMARY": str(tmp_path / "summary")}
    requirements = clone / "requirements-bitfold.txt"
    requirements.write_text("".join(line for line in requirements.open() if "==" not in line))

    steps = yaml.safe_load(workflow.read_text())["jobs"]["metrics"]["steps"]
    statuses = [
        subprocess.run(
            ["bash", "-eo", "pipefail", "-c", step["run"]], cwd=clone, env=environment
        ).returncode
        for step in steps
        if "run" in step
    ]
    assert statuses == [0, 0, 1, 0]
    assert (tmp_path / "site/bitfold/template/recipes/lora.yaml").is_file()
    assert "FAIL: worse" in (tmp_path / "posted").read_text()
