"""Whether a chat model still ends its answers. Equal KL does not promise that."""

import math
from statistics import fmean
from typing import Any

from bitfold.config.jobs import Windows
from bitfold.data.sampler import answer, batches
from bitfold.data.store import CHAT_TESTS, TokenFiles
from bitfold.evaluation.scoring import TestSet
from bitfold.files import Metrics, read_json
from bitfold.models.graph import Model
from bitfold.models.sampling import Script


def all_tests(files: TokenFiles, windows: dict[str, Windows]) -> list[TestSet]:
    """Return the tests that `windows` names, and those that tokenize wrote for a chat model."""
    whole = Windows(seq_len=0, max_windows=None, stride=None)
    chat = {name: whole for name in CHAT_TESTS if files.test(name).exists()}
    return [TestSet(files, name, cut) for name, cut in (windows | chat).items()]


def original_endings(files: TokenFiles) -> list[bool]:
    """Return whether each of the original's answers ended. A model that does not chat has none."""
    return list(read_json(files.chat)["ended"]) if files.chat.exists() else []


def endings(files: TokenFiles, model: Model, tokenizer: Any) -> list[bool]:
    """Have a model answer, with the prompts and the random numbers that the original had."""
    if not files.chat.exists():
        return []
    asked = read_json(files.chat)
    scripts, length = [Script(**script) for script in asked["scripts"]], asked["length"]
    parts = batches(scripts, length, model.config)
    return [row.ended for part in parts for row in answer(model, tokenizer, part, length)]


def add_endings(figures: dict[str, Metrics], ended: list[bool]) -> None:
    if ended and CHAT_TESTS[0] in figures:
        share = fmean(ended)
        stderr = math.sqrt(share * (1 - share) / len(ended))
        figures[CHAT_TESTS[0]] |= {"ended": share, "ended_stderr": stderr}
