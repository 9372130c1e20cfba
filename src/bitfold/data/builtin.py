"""Data sets that need no download."""

import random
from collections.abc import Callable
from importlib.resources import files
from pydoc_data.topics import topics

from bitfold.errors import BitfoldError
from bitfold.files import hash_values

Records = list[dict[str, str]]

MIX_KINDS = ("prose", "code", "sums", "chat", "languages")
GENERATED_ROWS = {"train": 4000, "validation": 200, "test": 500}
NAMES = """
    Adam Alice Amy Anna Ben Bob Carl Clara Dan David Ella Emma Eric Eva Frank Fred Grace Hannah
    Harry Helen Ian Jack James Jane John Julia Karen Kate Kevin Laura Leo Linda Lisa Lucy Maria
    Mark Mary Max Mike Nina Oliver Omar Paul Peter Rosa Ruth Sam Sara Simon Tom Victor Will
""".split()  # noqa: SIM905


def mix_file(name: str) -> str:
    return (files(__package__) / "mix" / name).read_text("utf-8")


def texts_fingerprint() -> str:
    names = sorted(file.name for file in (files(__package__) / "mix").iterdir())
    return hash_values(list(map(mix_file, names)))[:16]


def mixed_documents(kind: str) -> list[str]:
    """Return the documents of one kind from the built-in mix.

    A model wrote them, for their variety. What they say has not been checked.
    """
    return mix_file(f"{kind}.txt").rstrip("\n").split("\n%%\n")


def _mix(split: str) -> Records:
    if split != "train":
        raise BitfoldError(f"builtin:mix is for data.train only, and has no {split} split")
    rows = [{"text": text} for kind in MIX_KINDS for text in mixed_documents(kind)]
    random.Random(0).shuffle(rows)
    return rows


def _python_docs(split: str) -> Records:
    """Return a split of the language reference that ships with Python, one topic a row."""
    seen: set[str] = set()
    rows = []
    # Long topics quote short ones whole, which would put test text into training.
    for index, text in enumerate(sorted(topics.values(), key=lambda text: (len(text), text))):
        paragraphs = [part for part in text.split("\n\n") if part not in seen or len(part) < 40]
        seen.update(paragraphs)
        if {2: "test", 7: "test", 4: "validation"}.get(index % 10, "train") == split:
            rows.append({"text": "\n\n".join(paragraphs)})
    random.Random(0).shuffle(rows)
    return rows


def _coin_flip(rng: random.Random) -> dict[str, str]:
    heads = True
    events, steps = [], []
    for name in rng.sample(NAMES, 4):
        flips = rng.random() < 0.5
        heads ^= flips
        events.append(f"{name} {'flips' if flips else 'does not flip'} it.")
        steps.append(f"{name} {'flips' if flips else 'does not'}: {'heads' if heads else 'tails'}.")
    return {
        "question": f"A coin is heads up. {' '.join(events)} Is it still heads up?",
        "rationale": " ".join(steps),
        "answer": "yes" if heads else "no",
    }


def _last_letters(rng: random.Random) -> dict[str, str]:
    names = rng.sample(NAMES, 4)
    return {
        "question": f'Join the last letters of the words in "{" ".join(names)}".',
        "rationale": " ".join(f"{name} ends in {name[-1]}." for name in names),
        "answer": "".join(name[-1] for name in names),
    }


def _generated(make_row: Callable[[random.Random], dict[str, str]]) -> Callable[[str], Records]:
    """Return a function that generates a split of a symbolic task of Wei et al. 2022.

    No question is in two splits.
    """

    def rows(split: str) -> Records:
        rng = random.Random(0)
        unique: dict[str, dict[str, str]] = {}
        splits = {}
        for name, count in GENERATED_ROWS.items():
            before = len(unique)
            while len(unique) < before + count:
                row = make_row(rng)
                unique.setdefault(row["question"], row)
            splits[name] = list(unique.values())[before:]
        return splits[split]

    return rows


BUILTINS: dict[str, Callable[[str], Records]] = {
    "builtin:mix": _mix,
    "builtin:python-docs": _python_docs,
    "builtin:coin-flip": _generated(_coin_flip),
    "builtin:last-letters": _generated(_last_letters),
}


def builtin_rows(name: str, split: str) -> Records:
    return BUILTINS[name](split)
