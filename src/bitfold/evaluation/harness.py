"""Run lm-eval (lm-evaluation-harness) on a model that is already in memory."""

import io
import logging
import math
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest.mock import patch

from jinja2 import TemplateError
from tqdm import tqdm

from bitfold.config.jobs import Harness, ModelRef
from bitfold.errors import BitfoldError, first_line, some
from bitfold.evaluation.local_tasks import LAST_WORD, convert_files, read_benchmark
from bitfold.files import Metrics, hash_values, read_json_lines
from bitfold.models.graph import Model
from bitfold.models.hub import load_tokenizer

BOOTSTRAP_DRAWS = 1000
VALIDATION_SPLITS = ("validation", "val", "train")


@dataclass(frozen=True)
class Tasks:
    manager: Any
    named: list[Any]  # the tasks and groups that were asked for
    leaves: dict[str, Any]


class _NoBar(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


def _last_word_task(passages: Path) -> dict[str, Any]:
    import datasets

    items = read_json_lines(passages)
    if not items:
        raise BitfoldError(
            "data.test has no passage of spaced words from which to build last_word. "
            "Take it out of lm_eval.tasks."
        )
    return {
        "task": LAST_WORD,
        "custom_dataset": lambda **_: datasets.DatasetDict(test=datasets.Dataset.from_list(items)),
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "{{context}}",
        "doc_to_target": "{{target}}",
        "metric_list": [
            {"metric": "acc", "aggregation": "mean", "higher_is_better": True},
            {"metric": "perplexity", "aggregation": "perplexity", "higher_is_better": False},
        ],
        "metadata": {"version": 1.0},
    }


def _from_files(name: str, path: Path, scratch: Path) -> dict[str, Any]:
    """Return the lm-eval config of a task whose data comes from local files.

    The config is a group, since a group's member may override its data and keep lm-eval's prompts.
    """
    source = convert_files(name, path, scratch)
    if name != "mmlu":
        return {"group": "local", "task": [{"task": name, **source}]}
    # Overriding lm-eval's mmlu group would give all subjects one name, and keep only the last.
    subjects = {
        "group": "subjects",
        "task": [{"task": f"mmlu_{subject}", **source} for subject in read_benchmark(name, path)],
        "aggregate_metric_list": [{"metric": "acc", "weight_by_size": True}],
    }
    return {"group": "local", "task": [subjects]}


def load_tasks(harness: Harness, passages: Path) -> Tasks:
    """Load the lm-eval tasks that are asked for. `passages` is the file of last_word's items."""
    from lm_eval.tasks import TaskManager

    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    settings = harness.params
    manager = TaskManager(
        include_path=settings.include_path, include_defaults=harness.needs_stock_tasks
    )
    named: list[Any] = []
    leaves: dict[str, Any] = {}
    for name in settings.tasks:
        with tempfile.TemporaryDirectory() as scratch:
            spec: Any = name
            if name in settings.files:
                spec = _from_files(name, Path(settings.files[name]), Path(scratch))
            elif name == LAST_WORD and name not in manager.all_tasks:
                spec = _last_word_task(passages)
            try:
                loaded = manager.load([spec])
            except Exception as error:  # A task may run any code, and any loader.
                raise BitfoldError(
                    f"lm_eval task {name} could not be loaded: {first_line(error)}. "
                    "Without hub access, see lm_eval.files and lm_eval.include_path."
                ) from None
        groups = loaded.get("groups", {})
        if name == "mmlu" and name in settings.files:
            groups[name] = next(group for key, group in groups.items() if key.endswith("subjects"))
            groups[name].name = name
        named += [groups[name]] if name in groups else loaded["tasks"].values()
        leaves |= loaded["tasks"]
    return Tasks(manager, named, leaves)


@contextmanager
def _contained() -> Iterator[None]:
    """Keep lm-eval from starting processes, and from drawing bars for steps that take no time."""
    with ExitStack() as stack:
        # Its bootstrap would fork a pool, and hang if a worker inherits a handler of SIGTERM.
        stack.enter_context(patch.dict(os.environ, DISABLE_MULTIPROC="1"))
        # These run git and pip, for a record that we do not keep.
        for function in ("get_git_commit_hash", "add_env_info"):
            stack.enter_context(patch(f"lm_eval.evaluator.{function}", create=True))
        for module in ("lm_eval.api.task", "lm_eval.api.model", "tqdm"):
            stack.enter_context(patch(f"{module}.tqdm", _NoBar, create=True))
        stack.enter_context(redirect_stdout(io.StringIO()))
        yield


def evaluate_tasks(model: Model, ref: ModelRef, harness: Harness, tasks: Tasks) -> Metrics:
    from lm_eval import simple_evaluate

    from bitfold.evaluation.harness_model import HarnessModel

    settings = harness.params
    tokenizer = load_tokenizer(ref)
    if ref.add_bos and tokenizer("a")["input_ids"][0] != tokenizer.bos_token_id:
        tokenizer.add_bos_token = True
    seq2seq = model.config.is_encoder_decoder
    # HFLM ties the weights again, which would overwrite a head that has its own.
    with patch.object(model, "tie_weights"):
        wrapped = HarnessModel(
            model,
            backend="seq2seq" if seq2seq else "causal",
            tokenizer=tokenizer,
            batch_size=settings.batch_size,
            add_bos_token=None if seq2seq else ref.add_bos,
        )
    try:
        with _contained():
            results: Any = simple_evaluate(
                wrapped,
                tasks=tasks.named,
                task_manager=tasks.manager,
                num_fewshot=settings.num_fewshot,
                limit=settings.limit,
                bootstrap_iters=BOOTSTRAP_DRAWS,
                log_samples=False,
            )
    except (AssertionError, ValueError, TemplateError) as error:  # lm-eval refuses a task
        raise BitfoldError(
            f"lm_eval stopped on {some(settings.tasks)}: {first_line(error)}"
        ) from None
    scores: Metrics = {}
    for name, figures in results["results"].items():
        metrics: Metrics = {
            metric_key(key.removesuffix(",none")): float(value)
            for key, value in figures.items()
            if "," in key and isinstance(value, int | float)
            if math.isfinite(value) or "_stderr" not in key
        }
        # A filter's name follows that of its metric.
        higher_by_metric = results["higher_is_better"].get(name) or {}
        higher_by_key = {key: higher_by_metric.get(key.partition(",")[0]) for key in figures}
        directions_known = all(
            higher_by_key[key] is not None for key in figures if "," in key and "_stderr" not in key
        )
        if directions_known and metrics:
            metrics["lower_is_better"] = sorted(
                metric_key(key.removesuffix(",none"))
                for key, is_higher in higher_by_key.items()
                if is_higher is False
            )
        if name in tasks.leaves:
            documents = tasks.leaves[name].eval_docs
            count = min(settings.limit or len(documents), len(documents))
            metrics["protocol"] = {
                "harness": version("lm_eval"),
                "samples": count,
                "samples_sha256": hash_values([str(documents[i]) for i in range(count)])[:16],
                "num_fewshot": results["n-shot"].get(name) or 0,
                "add_bos": ref.add_bos,
            }
        scores[metric_key(name)] = metrics
    return scores


def metric_key(name: str) -> str:
    """Return an lm-eval name as a metric key.

    For example, 'exact_match_stderr,strict-match' becomes 'exact_match_strict_match_stderr'.
    """
    key = re.sub(r"[^a-z0-9_]", "_", name.lower())
    return key.replace("_stderr", "") + "_stderr" if "_stderr" in key else key


def validation_score(harness: Harness, ref: ModelRef, passages: Path) -> Callable[[Model], float]:
    """Return a function that measures a model's accuracy on the one lm-eval task.

    It uses a split other than the one that the task's final score comes from.
    """
    (name,) = harness.params.tasks
    tasks = load_tasks(harness, passages)
    for leaf, task in tasks.leaves.items():
        reported = task.config.test_split or task.config.validation_split
        spare = [
            split for split in VALIDATION_SPLITS if split in task.dataset and split != reported
        ]
        if not spare:
            raise BitfoldError(
                f"train.select_by: {leaf} has no split besides {reported}, which its final score "
                "comes from. Choose a task with a validation or training split."
            )
        task.config.test_split = spare[0]
        task.task_docs = task.eval_docs

    def accuracy(model: Model) -> float:
        figures = evaluate_tasks(model, ref, harness, tasks).get(metric_key(name), {})
        for key, value in figures.items():
            if key.startswith(("acc", "exact_match")) and not key.endswith("_stderr"):
                return float(value)
        raise BitfoldError(f"train.select_by: {name} reports neither acc nor exact_match")

    return accuracy
