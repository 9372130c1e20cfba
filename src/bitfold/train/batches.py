"""Which rows each step trains on."""

import math
from collections.abc import Iterator
from itertools import count, islice

from bitfold.config.params import TrainParams
from bitfold.data.batches import epoch_batches
from bitfold.data.store import TokenRows
from bitfold.train.objective import Selection

VALIDATIONS_PER_RUN = 3
TRAINED_PER_VALIDATED = 3  # the fewest rows to train on for each row validated, by default


class Schedule:
    """How many steps a run takes, the rows of each, and after which ones it validates."""

    def __init__(
        self, rows: TokenRows, train: TrainParams, seed: int, validation_rows: int
    ) -> None:
        self._rows, self._train, self._seed = rows, train, seed
        self.steps_per_epoch = train.steps_per_epoch(len(rows))
        self.steps = train.epochs * self.steps_per_epoch if train.epochs else train.steps or 0
        # In a short run, three validations would take half as long as the steps themselves.
        worthwhile = TRAINED_PER_VALIDATED * validation_rows / (train.batch_size * train.grad_accum)
        usual = math.ceil(max(self.steps / VALIDATIONS_PER_RUN, worthwhile))
        self._validate_every = train.validate_every or (
            self.steps_per_epoch if train.epochs else usual
        )

    def validates_after(self, step: int) -> bool:
        return step % self._validate_every == 0 or step == self.steps

    def from_step(self, done: int) -> Iterator[list[Selection]]:
        """Yield the micro-batches of each step after the first `done`."""
        return islice(self._endless(), done, self.steps)

    def _endless(self) -> Iterator[list[Selection]]:
        accumulate = self._train.grad_accum
        for epoch in count():
            batches = epoch_batches(self._rows, self._train.batch_size, self._seed, epoch)
            for start in range(0, len(batches), accumulate):
                yield [Selection(self._rows, rows) for rows in batches[start : start + accumulate]]
