"""Finding and comparing answers in generated text, as Ho, Schmid and Yun (2023) grade."""

import re
from collections.abc import Collection
from decimal import Decimal

MARKER = "-->"
PATTERNS = {
    "number": re.compile(r"(?:(?<![\w)])-)?(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)"),
    "yes_no": re.compile(r"\b(?:yes|no)\b", re.IGNORECASE),
    "choice": re.compile(r"\b[A-H]\b"),
}


def detect_kind(answers: Collection[str]) -> str:
    for kind, pattern in PATTERNS.items():
        if all(pattern.fullmatch(answer.strip(" .()$")) for answer in answers):
            return kind
    return "text"


def candidates(text: str, kind: str) -> list[str]:
    """Everything in the text that could be an answer, in a form that compares with ==."""
    if kind == "text":
        lines = (" ".join(line.lower().split()).strip(" .\"'") for line in text.splitlines())
        return [line for line in lines if line]
    found = PATTERNS[kind].findall(text)
    if kind == "number":
        return [f"{Decimal(number.replace(',', '')).normalize() + 0:f}" for number in found]
    return [word.lower() for word in found]


def prediction(text: str, kind: str) -> str | None:
    """The first candidate after the marker; without a marker, the last one in the text."""
    _, marker, after = text.partition(MARKER)
    found = candidates(after, kind)[:1] if marker else candidates(text, kind)[-1:]
    return found[0] if found else None


def same_answer(given: str, answer: str) -> bool:
    kind = detect_kind([answer])
    return prediction(given, kind) == prediction(answer, kind)


def grade(text: str, answer: str, kind: str) -> dict[str, str | bool | None]:
    predicted, wanted = prediction(text, kind), prediction(answer, kind)
    anywhere = candidates(text, kind)
    return {
        "prediction": predicted,
        "correct": predicted is not None and predicted == wanted,
        "contains_answer": wanted is not None
        and (any(wanted in line for line in anywhere) if kind == "text" else wanted in anywhere),
    }
