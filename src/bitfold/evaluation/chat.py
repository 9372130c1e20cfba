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


def add_endings(
    figures: dict[str, Metrics], files: TokenFiles, model: Model | None, tokenizer: Any = None
) -> None:
    """Add the share of answers that end. With no model it is that of the original's answers.

    A model gets the same prompts and the same random numbers as the original did.
    """
    if CHAT_TESTS[0] not in figures:
        return
    asked = read_json(files.chat)
    ended, length = asked["ended"], asked["length"]
    if model is not None:
        parts = batches([Script(**script) for script in asked["scripts"]], length, model.config)
        ended = [row.ended for part in parts for row in answer(model, tokenizer, part, length)]
    share = fmean(ended)
    stderr = math.sqrt(share * (1 - share) / len(ended))
    figures[CHAT_TESTS[0]] |= {"ended": share, "ended_stderr": stderr}
