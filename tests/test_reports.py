"""The report, the card, the gate and recipes."""

import csv
import io
import json
import shutil
import subprocess
from contextlib import chdir
from html.parser import HTMLParser
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from transformers import AutoModelForCausalLM, AutoTokenizer

from bitfold.commands.experiments import Experiment, pareto_front
from bitfold.commands.main import main
from bitfold.config.params import GateParams, Tolerance
from bitfold.config.reading import flatten, override, read_params
from bitfold.files import write_json
from bitfold.report.gate import advice, judge
from bitfold.report.text import code_block, csv_table, markdown_table, printable

ROOT = Path(__file__).parents[1]
MARKUP = '<script>x</script> | [a](b) *c* _d_ `e` &amp; <img src="f">'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def render(markdown):
    return Page(MarkdownIt("commonmark").enable("table").render(markdown))


def test_the_report_and_the_card_are_whole_and_keep_users_text_as_text(project, tmp_path, capsys):
    data = tmp_path / "<b>*rows*[1].jsonl"
    rows = ({"question": f"{n} {MARKUP}", "rationale": "so", "answer": n} for n in range(12))
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    project.run(
        {"data": {"train": str(data), "test": str(data), "seq_len": 128}, "train.method": "sparse"}
    )

    report = Page(project.artifact("report/index.html").read_text())
    assert MARKUP in report.text
    assert not {"script", "b", "a", "link"} & report.tags
    assert [link[:19] for link in report.links] == ["data:image/svg+xml;"] * 4
    card = render(project.artifact("export/compressed-tensors/README.md").read_text())
    assert data.name in card.text
    assert not {"b", "em", "a"} & card.tags
    assert project.metrics("calibrate")["sample_sha256"] in card.text
    with chdir(project.folder):
        main(["summary"])
    perplexity = f"{project.metrics('perplexity')['perplexity']:.2f} ±"
    assert all(perplexity in text for text in (report.text, card.text, capsys.readouterr().out))


def test_text_stays_text_in_markdown_and_csv():
    table = render(markdown_table(["a"], [[MARKUP]]))
    assert MARKUP in table.text
    assert table.tags == {"table", "thead", "tbody", "tr", "th", "td"}
    assert render(code_block("```\n<b>", "text")).tags == {"pre", "code"}
    rows = list(csv.reader(io.StringIO(csv_table(["a", "b", "c"], [["=1+1", -2, 'x,"y"']]))))
    assert rows[1] == ["'=1+1", "-2", 'x,"y"']


def test_generate_continues_a_prompt_with_the_final_model(project, capsys):
    folder = project.run({"quant.bits": 2}, "export").artifact("export/compressed-tensors")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer("The value", return_tensors="pt")
    said = AutoModelForCausalLM.from_pretrained(folder).generate(**prompt, max_new_tokens=5)
    capsys.readouterr()
    with chdir(project.folder):
        main(["generate", "The value", "--max-new-tokens", "5"])

    expected = tokenizer.decode(said[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    assert capsys.readouterr().out == printable(expected) + "\n"


GOOD = {"kl": 0.1, "top1_agreement": 0.8, "perplexity": 20.0, "protocol": {"seq_len": 512}}


@pytest.fixture
def committed(tmp_path):
    """A project in a subfolder of a repository, with its metrics committed."""
    folder = tmp_path / "sub folder"
    write_json(folder / "metrics/perplexity.json", GOOD)
    tolerances = {"perplexity.kl": {"relative": 0.1}, "*.top1_agreement": {"absolute": 0.02}}
    write_json(folder / "params.yaml", {"gate": {"tolerances": tolerances}})
    for command in (["init"], ["add", "."], ["commit", "-m", "Metrics"]):
        subprocess.run(["git", *command], cwd=tmp_path, check=True, capture_output=True)
    with chdir(folder):
        yield folder / "metrics/perplexity.json"


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        ({}, "same"),
        ({"kl": 0.11}, "within tolerance"),
        ({"kl": 0.01, "top1_agreement": 0.9}, "better"),
    ],
)
def test_the_gate_passes(committed, capsys, change, verdict):
    committed.write_text(json.dumps(GOOD | change))
    main(["gate", "HEAD"])
    assert f"| {verdict} |" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        ({"kl": 0.111}, "worse"),
        ({"top1_agreement": 0.77}, "worse"),
        ({"perplexity": 21.0}, "worse"),
        ({"kl": None}, "missing"),
        (None, "missing"),
        ({"perplexity": float("nan")}, "not finite"),
        ({"kl": "0.1"}, "not a number"),
        ({"protocol": {"seq_len": 2048}}, "protocol changed"),
        ({"protocol": {}}, "protocol changed"),
    ],
    ids=str,
)
def test_the_gate_fails(committed, capsys, change, verdict):
    committed.write_text(json.dumps(GOOD | change)) if change else committed.unlink()
    with pytest.raises(SystemExit, match="checks failed"):
        main(["gate", "HEAD"])
    assert f"FAIL: {verdict}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("before", "after", "fails"),
    [
        ({"exact_match_strict": 0.45}, {"exact_match_strict": 0.05}, True),
        ({"exact_match_strict": 0.45}, {"exact_match_strict": 0.44}, False),
        ({"bleu": 30.0}, {"bleu": 25.0}, True),
        ({"bits_per_byte": 1.2}, {"bits_per_byte": 1.0}, False),
        ({"ter": 50.0}, {"ter": 70.0, "lower_is_better": ["ter"]}, True),
        ({"ter": 50.0}, {"ter": 30.0, "lower_is_better": ["ter"]}, False),
        ({"em": 0.5}, {"em": 0.9, "lower_is_better": []}, False),
        ({"em": 0.5}, {"em": 0.9}, True),
        ({"em": 0.5}, {}, True),
        ({"acc": 0.5, "tuned": {"acc": 0.9}}, {"acc": 0.5}, False),
    ],
    ids=str,
)
def test_every_figure_of_the_harness_is_gated(before, after, fails):
    sides = [flatten({"lm_eval": {"task": own}}) for own in (before, after)]
    gate = GateParams(tolerances={"lm_eval.*.acc": Tolerance(absolute=0.08)})
    assert bool(advice(judge(*sides, gate))) == fails
    assert not judge(*sides, gate.model_copy(update={"ignore": ["lm_eval.task.*"]}))


def test_the_gate_names_an_unknown_revision(committed):
    with pytest.raises(SystemExit, match="no revision nope"):
        main(["gate", "nope"])


def test_use_writes_a_recipe_and_keeps_the_comments(tmp_path, capsys):
    params = Path(shutil.copy(ROOT / "params.yaml", tmp_path))
    before = params.read_text().splitlines()
    with chdir(tmp_path):
        main(["use"])
        assert "Q4_0 blocks" in capsys.readouterr().out
        main(["use", "gguf"])
        with pytest.raises(SystemExit, match="Did you mean gptq"):
            main(["use", "gtpq"])
    after = params.read_text()
    assert all(line[line.index("#") :] in after for line in before if "#" in line)
    assert len(set(before) - set(after.splitlines())) == 4
    assert (read_params(params).quant.layers[0].bits, read_params(params).export.formats) == (
        8,
        ["gguf"],
    )


def test_overrides_survive_hydras_grammar():
    from hydra.core.override_parser.overrides_parser import OverridesParser

    for value in (None, 2e-5, True, "builtin:a b,c", "007", [{"match": "*.q", "bits": 1.58}], []):
        assert OverridesParser.create().parse_override(f"a={override(value)}").value() == value


def test_the_pareto_front():
    assert pareto_front([1, 2, 2, 3, 3], [1, 5, 4, 5, 6]) == [True, True, False, False, True]


def test_seeds_runs_each_as_an_experiment_and_prints_mean_and_deviation(
    tmp_path, monkeypatch, capsys
):
    finished = []

    def dvc(*arguments, show):
        assert '--set-param=++train.method="none"' in arguments
        seed = int(arguments[-1].removeprefix("--set-param=++seed="))
        finished.append(
            Experiment(arguments[4], {}, {"perplexity.kl": seed / 10, "train.steps": 0})
        )

    monkeypatch.setattr("bitfold.commands.experiments.dvc", dvc)
    monkeypatch.setattr("bitfold.commands.experiments.experiments", lambda: finished)
    shutil.copy(ROOT / "params.yaml", tmp_path)
    with chdir(tmp_path):
        main(["seeds", "gptq", "--seeds", "1", "3", "5"])
    assert "0.3 ± 0.2" in capsys.readouterr().out
    _, row = csv.reader((tmp_path / "artifacts/seeds.csv").read_text().splitlines())
    assert (row[0], *map(float, row[1:])) == pytest.approx(
        ("perplexity.kl", 0.3, 0.2, 0.1, 0.3, 0.5)
    )
