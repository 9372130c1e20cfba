"""Find and compare answers in generated text, as Ho, Schmid and Yun (2023) grade them."""

import re
import unicodedata
from collections.abc import Collection
from decimal import Context, Decimal
from fractions import Fraction

MARKER = "-->"
# A letter or a digit of a script that puts spaces between words. Chinese, Japanese and Thai do
# not, and Korean joins particles to its words.
_LETTER = r"[^\W\u0e00-\u0e7f\u2e80-\ud7af]"
_CURRENCY = "$€£¥₹"
_DIGITS = r"\d{1,99}"
_GAP = "\u00a0\u2009\u202f"  # the spaces that separate thousands
_SIGN = rf"(?<!{_LETTER})(?<![)\]%])-(?:\\?[{_CURRENCY}]\s?)?|[负負]|\b[Nn]egative\s"
# The ways to write a number. The first that fits is taken.
_FORMS = {
    # 3/4 and 1 1/2, but not a date
    "fraction": rf"(?:{_DIGITS} )?(?<![\d/]){_DIGITS}/[1-9]\d{{0,98}}(?![\d/]|\.\d)",
    # 1.200,5 and 1.200.000
    "dotted": rf"[1-9]\d?\d?(?:(?:[.{_GAP}]\d{{3}}){{1,30}},{_DIGITS}|(?:\.\d{{3}}){{2,30}}(?!\d))",
    # 1,200.5 and 1,20,000 and 1'200
    "grouped": rf"[1-9]\d?\d?(?:,\d\d){{0,9}}(?:[,'’{_GAP}]\d{{3}}){{1,30}}(?!\d)(?:\.{_DIGITS})?",
    # 2,5 but not 1,2,3
    "comma": rf"(?<!\d,){_DIGITS},{_DIGITS}(?!\d|[,.]\d)",
    "plain": rf"(?:{_DIGITS}(?:\.{_DIGITS})?|(?<![\w.])\.{_DIGITS})(?:[eE][-+]?\d\d?(?!\w))?",
}
_ANY_FORM = "|".join(f"(?P<{name}>{pattern})" for name, pattern in _FORMS.items())
_NUMBER = rf"(?P<sign>{_SIGN})?(?:{_ANY_FORM})"
PATTERNS = {
    "number": re.compile(_NUMBER),
    "yes_no": re.compile(rf"(?<!{_LETTER})(?:yes|no)(?!{_LETTER})", re.IGNORECASE),
    "choice": re.compile(rf"(?<!{_LETTER})[A-H](?!{_LETTER})"),
}
_ASCII_SIGNS = {"−": "-", "–": "-", "﹣": "-", "⁄": "/", "٫": ".", "٬": ",", "，": ", "}


def _ascii_character(match: re.Match[str]) -> str:
    character = match[0]
    if character in _ASCII_SIGNS:
        return _ASCII_SIGNS[character]
    if character.isdecimal():
        return str(unicodedata.decimal(character))
    kind = unicodedata.decomposition(character)
    plain = unicodedata.normalize("NFKC", character)
    if kind.startswith("<fraction>"):
        return f" {plain.replace('⁄', '/')}"
    return plain if kind.startswith("<wide>") else character


def _plain(text: str) -> str:
    """Return the text with the digits and signs of any script, and of LaTeX, in ASCII."""
    text = re.sub(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r" \1/\2", text).replace("{,}", ",")
    text = re.sub(r"[^\x00-\x7f]", _ascii_character, text)
    return re.sub(r"(?<=-) (?=\d+/)|(?<=\d ) (?=\d+/)", "", text)


def _number(match: re.Match[str]) -> str:
    """Return a number in one spelling: an exact decimal, or else a fraction in lowest terms."""
    if match["fraction"]:
        value = sum(map(Fraction, match["fraction"].split()), Fraction())
    elif with_comma := match["dotted"] or match["comma"]:
        value = Fraction(re.sub(r"[^\d,]", "", with_comma).replace(",", "."))
    else:
        value = Fraction(match["plain"] or re.sub(r"[^\d.]", "", match["grouped"]))
    if match["sign"]:
        value = -value
    exact = Context(prec=400)
    decimal = exact.divide(Decimal(value.numerator), value.denominator).normalize(exact)
    return f"{decimal:f}" if Fraction(decimal) == value else str(value)


def detect_kind(answers: Collection[str]) -> str:
    for kind, pattern in PATTERNS.items():
        bare = (
            _plain(answer).rstrip(f" .。)%{_CURRENCY}").lstrip(f" ({_CURRENCY}")
            for answer in answers
        )
        if all(map(pattern.fullmatch, bare)):
            return kind
    return "text"


def candidates(text: str, kind: str) -> list[str]:
    """Return everything in the text that could be an answer, in a form that compares with ==."""
    if kind == "text":
        folded = unicodedata.normalize("NFKC", text).casefold()
        lines = (" ".join(line.split()).strip(" .。।\"'“”„«»「」") for line in folded.splitlines())
        return [line for line in lines if line]
    matches = PATTERNS[kind].finditer(_plain(text))
    return [_number(match) if kind == "number" else match[0].lower() for match in matches]


def prediction(text: str, kind: str) -> str | None:
    """Return the first candidate after the marker or, without a marker, the last in the text."""
    _, marker, after = text.partition(MARKER)
    answers = candidates(after, kind)[:1] if marker else candidates(text, kind)[-1:]
    return answers[0] if answers else None


def same_answer(given: str, answer: str) -> bool:
    kind = detect_kind([answer])
    return prediction(given, kind) == prediction(answer, kind)


def grade(text: str, answer: str, kind: str) -> dict[str, str | bool | None]:
    predicted, expected = prediction(text, kind), prediction(answer, kind)
    anywhere = candidates(text, kind)
    if kind == "text":
        contains_answer = expected is not None and any(expected in line for line in anywhere)
    else:
        contains_answer = expected in anywhere
    return {
        "prediction": predicted,
        "correct": predicted is not None and predicted == expected,
        "contains_answer": contains_answer,
    }
