"""The error that users are meant to read."""

import errno
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class BitfoldError(Exception):
    """A problem with the user's input or machine. Stages print it without a traceback."""


class LimitError(BitfoldError):
    """The machine ran out of something."""


def _system_errors(*codes: int) -> str:
    return "|".join(re.escape(os.strerror(code)) for code in codes)


# How the libraries report each limit, what to tell the user, and what they can do. They wrap the
# system's error in their own, and numpy says only that it wrote less than it was asked to.
LIMITS = (
    (
        _system_errors(errno.EFBIG),
        "a file reached the size limit",
        "Raise `ulimit -f`, or use another file system,",
    ),
    (
        _system_errors(errno.ENOSPC, errno.EDQUOT) + r"|\d+ requested and \d+ written",
        "the disk filled up",
        "Free space, raise any `ulimit -f`, or lower calibrate.tokens,",
    ),
    ("CUDA out of memory|MPS backend out of memory", "the GPU ran out of memory", None),
    (
        _system_errors(errno.ENOMEM)
        + "|MemoryError|can't allocate memory|bad_alloc|failed to map segment|start new thread",
        "memory ran out",
        "Raise the limit (see `ulimit -v`), or state it in resources.memory_gb,",
    ),
    (_system_errors(errno.EMFILE), "too many files were open", "Raise `ulimit -n`"),
)

# What takes less of a GPU, by the stage that ran out of it.
ON_GPU = {
    "train": "Lower data.seq_len or train.batch_size, or free the GPU,",
    "calibrate": "Free the GPU, or set ptq.method: gptq or resources.device: cpu,",
    "ptq": "Free the GPU, or set ptq.method: gptq or resources.device: cpu,",
    "lm_eval": "Lower lm_eval.batch_size, or free the GPU,",
    "answers": "Lower answers.batch_size, or free the GPU,",
}
ON_GPU_OTHERWISE = "Free the GPU, or set resources.device: cpu,"


@contextmanager
def explaining_limits(work: str, rerun: str) -> Iterator[None]:
    """Turn running out of disk, memory or file handles into one line."""
    try:
        yield
    except LimitError:
        raise
    except Exception as error:
        # Our own messages may quote the user's text, so only what caused them counts.
        causes = (
            [error.__context__] if isinstance(error, BitfoldError) else [error, error.__context__]
        )
        said = " ".join(f"{type(cause).__name__}: {cause}" for cause in causes)
        for pattern, problem, advice in LIMITS:
            if re.search(pattern, said):
                raise LimitError(
                    f"{problem} during {work}. {advice or ON_GPU.get(work, ON_GPU_OTHERWISE)} and "
                    f"run {rerun}: finished stages, solved blocks and the last checkpoint are kept."
                ) from None
        raise


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return ' Did you mean X?' for the nearest choice, or nothing."""
    nearest = get_close_matches(word, list(choices), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def some(names: Iterable[str], most: int = 4) -> str:
    """List a few names and count the rest."""
    listed = list(names)
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
