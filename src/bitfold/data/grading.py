"""Finding and comparing answers in generated text, as Ho, Schmid and Yun (2023) grade."""

import re
import unicodedata
from collections.abc import Collection
from decimal import Context, Decimal
from fractions import Fraction

MARKER = "-->"
# A letter or a digit, of a script that parts its words. Chinese, Japanese and Thai do not, and
# Korean joins particles to them.
_LETTER = r"[^\W\u0e00-\u0e7f\u2e80-\ud7af]"
_CURRENCY = "$€£¥₹"
_DIGITS, _GAP = r"\d{1,99}", "\u00a0\u2009\u202f"  # The gaps part thousands.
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
_NUMBER = rf"(?P<sign>{_SIGN})?(?:{'|'.join(f'(?P<{k}>{own})' for k, own in _FORMS.items())})"
PATTERNS = {
    "number": re.compile(_NUMBER),
    "yes_no": re.compile(rf"(?<!{_LETTER})(?:yes|no)(?!{_LETTER})", re.IGNORECASE),
    "choice": re.compile(rf"(?<!{_LETTER})[A-H](?!{_LETTER})"),
}
_SAME = {"−": "-", "–": "-", "﹣": "-", "⁄": "/", "٫": ".", "٬": ",", "，": ", "}


def _character(found: re.Match[str]) -> str:
    own = found[0]
    if own in _SAME:
        return _SAME[own]
    if own.isdecimal():
        return str(unicodedata.decimal(own))
    kind, plain = unicodedata.decomposition(own), unicodedata.normalize("NFKC", own)
    if kind.startswith("<fraction>"):
        return f" {plain.replace('⁄', '/')}"
    return plain if kind.startswith("<wide>") else own


def _plain(text: str) -> str:
    """With the digits and signs of any script, and LaTeX's, as ASCII has them."""
    text = re.sub(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r" \1/\2", text).replace("{,}", ",")
    text = re.sub(r"[^\x00-\x7f]", _character, text)
    return re.sub(r"(?<=-) (?=\d+/)|(?<=\d ) (?=\d+/)", "", text)


def _number(found: re.Match[str]) -> str:
    """In one spelling: a decimal if it has one, or else a fraction in lowest terms."""
    if found["fraction"]:
        value = sum(map(Fraction, found["fraction"].split()), Fraction())
    elif with_comma := found["dotted"] or found["comma"]:
        value = Fraction(re.sub(r"[^\d,]", "", with_comma).replace(",", "."))
    else:
        value = Fraction(found["plain"] or re.sub(r"[^\d.]", "", found["grouped"]))
    value *= -1 if found["sign"] else 1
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
    """Everything in the text that could be an answer, in a form that compares with ==."""
    if kind == "text":
        folded = unicodedata.normalize("NFKC", text).casefold()
        lines = (" ".join(line.split()).strip(" .。।\"'“”„«»「」") for line in folded.splitlines())
        return [line for line in lines if line]
    found = PATTERNS[kind].finditer(_plain(text))
    return [_number(own) if kind == "number" else own[0].lower() for own in found]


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
