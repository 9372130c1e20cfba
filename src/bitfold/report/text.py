"""Tables and quoting that keep a user's text from acting as markup, formulas or control codes."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any

Table = Sequence[Sequence[str]]


def markdown(text: str) -> str:
    """Return the text on one line, with Markdown's special characters escaped."""
    one_line = " ".join(text.split())
    # An underscore inside a word is not emphasis, and metric keys are full of them.
    return re.sub(r"[\\`*\[\]<>|&~$@#!]|(?<![^\W_])_|_(?![^\W_])|:(?=//)", r"\\\g<0>", one_line)


def markdown_table(header: Sequence[str], rows: Table) -> str:
    lines = [[markdown(cell) for cell in row] for row in [header, *rows]]
    lines.insert(1, ["---"] * len(header))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def code_block(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def printable(text: str) -> str:
    """Escape the control characters that a terminal would act on."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def plain_table(header: Sequence[str], rows: Table) -> str:
    lines = [[printable(cell) for cell in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "   ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip()
        for line in lines
    )


def csv_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    """Return a table as CSV.

    Text that a spreadsheet would run as a formula gets an apostrophe. Numbers do not.
    """

    def inert(cell: Any) -> Any:
        risky = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if risky else cell

    out = io.StringIO()
    csv.writer(out, lineterminator="\n").writerows(map(inert, row) for row in [header, *rows])
    return out.getvalue()
