"""The evaluation stages, against plain loops over stock transformers."""

import json
import math
import shutil
import zipfile
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from torch.nn.functional import cross_entropy, kl_div
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from bitfold.config.params import LmEvalParams, Params, QuantParams
from bitfold.data.store import TokenRows
from bitfold.errors import BitfoldError
from bitfold.evaluation.answers import generate
from bitfold.evaluation.harness import load_tasks, metric_key
from bitfold.evaluation.harness_model import HarnessModel
from bitfold.files import read_json_lines
from bitfold.models.activations import attach_quantizers
from bitfold.models.describe import describe
from bitfold.plan.schemes import make_activations
from bitfold.run.resolve.tasks import resolve_harness
from tests.tiny import corpus, make_model, make_tokenizer

DENSE = {"train.method": "none", "export.formats": ["dense"]}


def models(project, auto=AutoModelForCausalLM):
    folders = project.settings["model.name"], project.artifact("export/dense")
    return [
        auto.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
        for folder in folders
    ]


def stream():
    return torch.tensor(make_tokenizer()("\n\n".join(corpus()))["input_ids"])


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
def test_perplexity_kl_and_agreement_equal_a_plain_loop(new_project, family):
    project = new_project(family).run(DENSE | {"train.also": ["head"], "train.lr": 0.01}, "export")
    windows = stream()[: 3 * 48].view(3, 48)
    original, final = (model(windows).logits[:, :-1].log_softmax(-1) for model in models(project))
    losses = cross_entropy(final.transpose(1, 2), windows[:, 1:], reduction="none").mean(1)
    expected = {
        "perplexity": losses.mean().exp(),
        "perplexity_stderr": losses.mean().exp() * losses.std() / math.sqrt(3),
        "kl": kl_div(final, original, log_target=True, reduction="sum") / (3 * 47),
        "top1_agreement": (final.argmax(-1) == original.argmax(-1)).float().mean(),
        "tokens": 3 * 47,
    }
    measured, baseline = project.metrics("perplexity"), project.metrics("baseline")
    for key, value in expected.items():
        assert measured[key] == pytest.approx(float(value), rel=1e-3), key
    before = cross_entropy(original.transpose(1, 2), windows[:, 1:]).exp()
    assert baseline["perplexity"] == pytest.approx(float(before), rel=1e-4)
    assert baseline["protocol"] == measured["protocol"]


def test_a_stride_scores_each_token_once_and_extra_sets_have_their_own_protocol(project):
    extra = [
        {"name": "sliding", "stride": 16},
        {"name": "other", "data": "builtin:python-docs", "seq_len": 20},
    ]
    project.run(DENSE | {"perplexity.extra": extra}, "export")
    figures, ids, final = project.metrics("perplexity")["extra"], stream(), models(project)[1]
    losses = [
        cross_entropy(
            final(ids[None, at : at + 48]).logits[0, :-1], ids[at + 1 : at + 48], reduction="none"
        )[-16 if at else 0 :]
        for at in (0, 16, 32)
    ]
    assert figures["sliding"]["tokens"] == 79
    assert figures["sliding"]["perplexity"] == pytest.approx(
        float(torch.cat(losses).mean().exp()), rel=1e-4
    )
    assert figures["other"]["tokens"] == 3 * 19
    assert (
        figures["other"]["protocol"]["tokens_sha256"]
        != figures["sliding"]["protocol"]["tokens_sha256"]
    )


def test_an_encoder_decoders_perplexity_is_that_of_the_target(new_project):
    data = {
        "train": "builtin:coin-flip",
        "test": "builtin:coin-flip",
        "seq_len": 256,
        "max_tokens": 2000,
    }
    project = new_project("t5").run(
        DENSE | {"data": data, "lm_eval.tasks": ["last_word"]}, "report"
    )

    final, total, count = models(project, AutoModelForSeq2SeqLM)[1], 0, 0
    for source, target in TokenRows(project.artifact("tokenize/test/test.arrow")).first(3):
        total += len(target) * final(torch.tensor([source]), labels=torch.tensor([target])).loss
        count += len(target)
    assert project.metrics("perplexity")["perplexity"] == pytest.approx(
        math.exp(total / count), rel=1e-4
    )
    saved = read_json_lines(project.artifact("answers/completions.jsonl"))
    assert len(saved) == project.metrics("answers")["questions"] == 6
    assert project.metrics("answers")["accuracy"] == pytest.approx(
        sum(row["correct"] for row in saved) / 6
    )
    assert (
        project.metrics("baseline")["answers"]["protocol"] == project.metrics("answers")["protocol"]
    )


@pytest.mark.parametrize("add_bos", [False, True])
def test_the_harness_scores_the_final_weights_with_the_stated_bos(project, add_bos):
    # The head is trained apart from the embeddings, so tying them again would show.
    changes = {
        "train.also": ["head"],
        "train.lr": 0.01,
        "lm_eval.tasks": ["last_word"],
        "model.add_bos": add_bos,
    }
    project.run(DENSE | changes, "export")
    items, tokenizer = (
        read_json_lines(project.artifact("tokenize/test/last_word.jsonl"))[:6],
        make_tokenizer(),
    )
    reported = project.metrics("baseline")["lm_eval"], project.metrics("lm_eval")
    for model, scores in zip(models(project), reported, strict=True):
        total = 0
        for item in items:
            ids = torch.tensor(
                [1] * add_bos + tokenizer(item["context"] + item["target"])["input_ids"]
            )
            count = len(tokenizer(item["target"])["input_ids"])
            total += cross_entropy(
                model(ids[None]).logits[0, -count - 1 : -1], ids[-count:], reduction="sum"
            )
        assert math.log(scores["last_word"]["perplexity"]) == pytest.approx(
            float(total) / 6, rel=1e-4
        )
        assert scores["last_word"]["protocol"]["add_bos"] is add_bos


def test_a_users_own_task_runs_with_few_shots_and_its_data_is_watched(project):
    folder = shutil.copytree(
        Path(__file__).parents[1] / "data/tasks", project.folder / "data/tasks"
    )
    harness = {"tasks": ["opposites"], "include_path": "data/tasks", "num_fewshot": 2, "limit": 4}
    scores = project.run(DENSE | {"lm_eval": harness}, "lm_eval").metrics("lm_eval")["opposites"]
    assert (scores["protocol"]["num_fewshot"], scores["protocol"]["samples"]) == (2, 4)
    assert {"acc", "acc_stderr"} <= scores.keys()
    rows = folder / "opposites.jsonl"
    rows.write_text(rows.read_text().replace("hot", "wet"))
    assert project.run(DENSE | {"lm_eval": harness}, "lm_eval").ran == [
        "resolve",
        "baseline",
        "lm_eval",
    ]


@pytest.mark.slow
def test_benchmarks_run_from_their_original_files_with_the_harnesss_prompts(project, tmp_path):
    choices = [{"text": text, "label": label} for text, label in (("red", "1"), ("blue", "2"))]
    contents = {
        "lambada.jsonl": {"text": "She opened the door"},
        "valid.jsonl": {"goal": "Open it", "sol1": "pull", "sol2": "sing"},
        "ARC-Easy-Test.jsonl": {"question": {"stem": "Sky?", "choices": choices}, "answerKey": "2"},
    }
    for name, row in contents.items():
        (tmp_path / name).write_text(2 * (json.dumps(row) + "\n"))
    (tmp_path / "valid-labels.lst").write_text("0\n1\n")
    with zipfile.ZipFile(tmp_path / "mmlu.zip", "w") as archive:
        for split in ("dev", "val", "test"):
            archive.writestr(
                f"data/{split}/anatomy_{split}.csv", f'"A {split}, or NA?",NA,1,2,3,B\n' * 2
            )
    names = ["lambada_openai", "piqa", "arc_easy", "mmlu_anatomy"]
    files = {
        name: str(tmp_path / file)
        for name, file in zip(names, [*contents, "mmlu.zip"], strict=True)
    }
    with chdir(project.folder):
        harness = resolve_harness(LmEvalParams(files=files), names, "tasks", project.workspace)
    tasks = load_tasks(harness, None).leaves
    prompts = {
        n: (t.doc_to_text(t.eval_docs[1]), t.doc_to_target(t.eval_docs[1]))
        for n, t in tasks.items()
    }
    assert prompts == {
        "lambada_openai": ("She opened the", " door"),
        "piqa": ("Question: Open it\nAnswer:", 1),
        "arc_easy": ("Question: Sky?\nAnswer:", 1),
        "mmlu_anatomy": ("A test, or NA?\nA. NA\nB. 1\nC. 2\nD. 3\nAnswer:", 1),
    }


def test_a_task_chooses_the_best_state_on_a_split_that_is_not_its_test(project, monkeypatch):
    folder = project.folder / "tasks"
    folder.mkdir()
    for split in ("validation", "test"):
        (folder / f"{split}.jsonl").write_text(2 * (json.dumps({"q": split, "label": 0}) + "\n"))
    task = {
        "task": "own",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {s: f"tasks/{s}.jsonl" for s in ("validation", "test")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "q",
        "doc_to_choice": ["a", "b"],
        "doc_to_target": "label",
    }
    (folder / "own.yaml").write_text(json.dumps(task))
    asked, original = set(), HarnessModel.loglikelihood
    monkeypatch.setattr(
        HarnessModel,
        "loglikelihood",
        lambda lm, rs: asked.update(r.args[0] for r in rs) or original(lm, rs),
    )
    project.run({"train.select_by": "own", "lm_eval.include_path": "tasks"}, "train")
    assert asked == {"validation"}
    assert project.metrics("train")["score"] in (0, 1)
    with pytest.raises(BitfoldError, match="no split besides test"):
        project.run({"train.select_by": "last_word"}, "train")


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "t5"])
def test_padded_cached_generation_with_a_quantized_cache_equals_one_prompt_at_a_time(family):
    model, tokenizer = make_model(family).double(), make_tokenizer()
    layout = describe(make_model(family), tokenizer)
    prompts = [[5, 9, 200, 31, 7, 8], [77, 3]]
    unquantized = generate(model, tokenizer, prompts, 8)
    attach_quantizers(
        model, make_activations(Params(quant=QuantParams(act_bits=4, kv_bits=2)), layout, {})
    )
    batched = generate(model, tokenizer, prompts, 8)
    for prompt, (text, _) in zip(prompts, batched, strict=True):
        said = []
        while len(said) < 8 and 0 not in said:
            decoder = {"decoder_input_ids": torch.tensor([[1, *said]])} if layout.seq2seq else {}
            inputs = torch.tensor([prompt if layout.seq2seq else prompt + said])
            said.append(int(model(inputs, **decoder, use_cache=False).logits[0, -1].argmax()))
        assert text == tokenizer.decode(said, skip_special_tokens=True)
    assert batched != unquantized or layout.seq2seq


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_our_scoring_of_requests_equals_the_harnesss_own(family, monkeypatch):
    from lm_eval.models.huggingface import HFLM

    monkeypatch.setattr("bitfold.models.head.Head.tokens_per_chunk", 5)
    model, generator = make_model(family), torch.Generator().manual_seed(0)

    def tokens(count):
        return torch.randint(300, (count,), generator=generator).tolist()

    shared = tokens(7)
    likeliest = int(model(torch.tensor([shared])).logits[0, -1].argmax())
    pairs = [(shared, [likeliest]), (shared, [5]), (shared[:-2], [*shared[-2:], 9])]
    pairs += [(tokens(context), tokens(said)) for context, said in ((1, 1), (40, 3), (3, 24))]
    requests = [(None, *pair) for pair in pairs]
    # Its own cache misreads requests that share a row but score a different number of tokens.
    options = {
        "tokenizer": make_tokenizer(),
        "batch_size": 3,
        "max_length": 24,
        "logits_cache": False,
    }
    ours, theirs = (
        kind(model, **options)._loglikelihood_tokens(requests) for kind in (HarnessModel, HFLM)
    )
    assert (
        [greedy for _, greedy in ours] == [greedy for _, greedy in theirs] == [True] + [False] * 5
    )
    assert [score for score, _ in ours] == pytest.approx([score for score, _ in theirs], rel=1e-5)


def test_the_harness_forks_no_pool_and_shows_only_our_bar(project, monkeypatch, capfd):
    monkeypatch.setattr("multiprocessing.Pool", None)
    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    scores = project.run({"lm_eval.tasks": ["last_word"]}, "baseline").metrics("baseline")
    assert scores["lm_eval"]["last_word"]["perplexity_stderr"] > 0
    said = capfd.readouterr()
    assert not said.out
    lines = [line for line in said.err.splitlines() if line.strip() and " run " not in line]
    labels = {line.partition(":")[0] for line in lines}
    assert labels == {"note", "data.train", "data.test", "Perplexity", "Tasks"}


def test_a_model_that_changes_its_logits_after_the_head_is_refused():
    def scale(module, args, output):
        output.logits *= 1.001

    model = make_model()
    model.register_forward_hook(scale)
    with pytest.raises(BitfoldError, match="changes its logits after the head"):
        describe(model, make_tokenizer())


def test_metric_keys():
    assert metric_key("exact_match_stderr,strict-match") == "exact_match_strict_match_stderr"


@pytest.mark.slow
def test_mmlu_scores_every_subject_and_weights_them_by_size(project, tmp_path):
    sizes = {"anatomy": 4, "virology": 2}
    (tmp_path / "mmlu").mkdir()
    for subject, size in sizes.items():
        for split in ("dev", "val", "test"):
            rows = "".join(f"Which?,1,2,3,4,{letter}\n" for letter in "ABCD"[:size])
            (tmp_path / f"mmlu/{subject}_{split}.csv").write_text(rows)
    harness = {"tasks": ["mmlu"], "files": {"mmlu": str(tmp_path / "mmlu")}}
    scores = project.run({"lm_eval": harness}, "baseline").metrics("baseline")["lm_eval"]
    assert {s: scores[f"mmlu_{s}"]["protocol"]["samples"] for s in sizes} == sizes
    right = sum(size * scores[f"mmlu_{subject}"]["acc"] for subject, size in sizes.items())
    assert scores["mmlu"]["acc"] == pytest.approx(right / 6, abs=1e-5)
