"""Asking torch-bound libraries a question once, in a child process, and keeping the answer."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from importlib import import_module
from importlib.metadata import version
from typing import Any

from bitfold.errors import BitfoldError
from bitfold.files import hash_values, read_json, state_folder, write_json
from bitfold.resolve.code import code_fingerprint

PROBES = "bitfold.resolve.probes"


def _call(function: str, arguments: tuple[Any, ...]) -> Any:
    return getattr(import_module(PROBES), function)(*arguments)


def in_child_process(function: str, arguments: tuple[Any, ...]) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(_call, function, arguments).result()
        except BrokenProcessPool:
            raise BitfoldError(f"{function} was killed, probably for lack of memory") from None


def probe(function: str, *arguments: Any, key: str) -> Any:
    """Call a function of `probes`. `key` stands for everything that its arguments point to."""
    versions = [version("transformers"), version("lm_eval"), code_fingerprint(PROBES)]
    memo = state_folder("probes") / f"{hash_values(function, key, versions)[:24]}.json"
    if not memo.exists():
        write_json(memo, in_child_process(function, arguments))
    return read_json(memo)
