"""Build a cloze task from any text, in the manner of LAMBADA (Paperno et al. 2016)."""

import re
from collections.abc import Iterator

PASSAGE_WORDS = 56
SHORTEST_CONTEXT = 12
SHORTEST_TARGET = 4


def last_word_items(text: str) -> Iterator[dict[str, str]]:
    """Yield a context and a target word for each passage of the text.

    The target is a word that the passage has used before, if there is one.
    """
    words: list[str] = []
    for match in re.finditer(r"\S+", text):
        words.append(match.group())
        if len(words) == PASSAGE_WORDS:
            yield from _item(words)
            words = []
    yield from _item(words)


def _item(words: list[str]) -> Iterator[dict[str, str]]:
    ends = [
        index
        for index in range(SHORTEST_CONTEXT, len(words))
        if words[index].isalpha() and len(words[index]) >= SHORTEST_TARGET
    ]
    if ends:
        end = max(ends, key=lambda index: (words[index] in words[:index], index))
        yield {"context": " ".join(words[:end]), "target": f" {words[end]}"}
