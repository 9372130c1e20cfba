"""Find test text in the training text, by runs of 13 words as Brown et al. 2020 did."""

import re
from collections.abc import Iterator

RUN = 13  # words
SHORTEST = 6  # words. A line shorter than RUN counts as one passage, down to this length.
MOST_PASSAGES = 20_000  # of a test text, from its start
# Chinese and Japanese have no spaces, so each of their characters is a word.
WORD = re.compile(r"[^\W\u2e80-\u9fff]+|\w")


def _runs(text: str, stride: int) -> Iterator[int]:
    for line in text.lower().splitlines():
        words = WORD.findall(line)
        if len(words) >= RUN:
            yield from map(hash, zip(*(words[at::stride] for at in range(RUN)), strict=False))
        elif len(words) >= SHORTEST:
            yield hash(tuple(words))


class Passages:
    """The hashed passages of one test text, and those of them that the training text has too."""

    def __init__(self) -> None:
        self.all = set[int]()
        self.leaked = set[int]()

    def add(self, test: str) -> None:
        if len(self.all) < MOST_PASSAGES:
            self.all.update(_runs(test, RUN))

    def look_in(self, training: str) -> None:
        if self.all:
            self.leaked |= self.all.intersection(_runs(training, 1))
