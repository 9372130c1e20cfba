"""The rows of the user's data on which tuning is judged."""

import numpy as np

from bitfold.errors import BitfoldError
from bitfold.files import hash_values

SHARE = 0.1
FEWEST, MOST = 32, 128  # rows. The fewest gives way, so that three quarters are left.


def rows_to_test(identities: list[str], count: int) -> np.ndarray:
    """Return the indices of the rows to hold out, of `count`. Rows of text have no identities.

    No seed has a say, so that all experiments are judged on the same rows.
    """
    groups = sorted(set(identities), key=hash_values)
    available = len(groups) or count
    wanted = min(max(round(SHARE * available), FEWEST), MOST, available // 4)
    if not wanted:
        raise BitfoldError(
            f"data.train gives {available} rows, which is too few to hold some out and judge the "
            "tuning on them. Add data, lower data.seq_len, or set data.test."
        )
    if not identities:  # Neighbouring rows of a text are alike, so those that are held out adjoin.
        return np.arange(count - wanted, count)
    return np.flatnonzero(np.isin(identities, groups[:wanted]))
