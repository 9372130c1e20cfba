"""What the core is told. No torch import, so that a run is planned without it."""

import math
from collections.abc import Mapping
from statistics import fmean
from typing import Literal

from bitfold.config.layout import StoredDtype, Target
from bitfold.config.strict import Strict
from bitfold.formats.scheme import Scheme, Search

Solver = Literal["rtn", "gptq", "guided"]
Schemes = dict[str, Scheme]  # by layer. A layer that stays in float has no entry.

DAMPING_PER_NOISE = 0.6
TALLEST_OUTPUT_CURVATURE = 1 << 14  # rows. G of more is kept in parts, which are independent.
WIDEST_IN_FLOAT32 = 2048  # A wider curvature is stored in 16 bits.
SMALL_SCRATCH = 5e9  # bytes of activations on disk, which it is not worth any time to save
STATES_OF_DRIFT = 8  # how often over drift correction has its tokens' hidden states on disk
MOST_CACHED_OUTPUTS = 1 << 29  # bytes of layers' outputs that drift correction keeps, to save time


class Measurement(Strict):
    """Which statistics to gather. None of this depends on the size or the format."""

    targets: dict[str, Target]
    block_groups: list[list[str]]
    hessians: bool  # XᵀX of each layer's inputs, for GPTQ
    curvatures: bool  # H and the diagonal of G, for a budget and the guided solver
    output_curvatures: bool  # all of G, for the guided solver
    use_bfloat16: bool  # where it is fast and harmless
    seed: int

    @property
    def needs_text(self) -> bool:
        return self.hessians or self.curvatures


class SolverSettings(Strict):
    method: Solver
    search: Search
    damping: float | None  # None: by the evidence
    drift_below: float  # Drift is corrected if the blocks' mean bits are below this.
    dtype: StoredDtype  # in which the norms that equalization changes will be stored
    fixed: list[str] = []  # tensors that equalization must leave as they are

    def damping_for(self, width: int, tokens: int) -> float:
        """Return the damping of a second moment of this width, from so many tokens."""
        return DAMPING_PER_NOISE * noise(width, tokens) if self.damping is None else self.damping


def noise(width: int, tokens: int) -> float:
    """Return the relative error of a second moment's spectrum, by Marchenko and Pastur's law."""
    return math.sqrt(width / max(tokens, 1))


def output_parts(rows: int) -> int:
    return math.ceil(rows / TALLEST_OUTPUT_CURVATURE)


def checkpoint_stride(blocks: int, state_bytes: float, weights: int) -> int:
    """Return every how many blocks the backward pass stores its inputs. It recomputes the others.

    All are stored if they take at most twice a 16-bit source, of which `weights` are in blocks.
    """
    return 1 if blocks * state_bytes <= max(SMALL_SCRATCH, 4 * weights) else math.ceil(blocks**0.5)


def drift_stride(state_bytes: float, weights: int) -> int:
    """Return every how many batches drift correction takes one, to keep its scratch files small."""
    return math.ceil(STATES_OF_DRIFT * state_bytes / max(SMALL_SCRATCH, 1.5 * weights))


class Unit(Strict):
    """Layers that must get the same scheme."""

    layers: list[str]
    sizes: list[
        tuple[int, int]
    ]  # each scheme that they may get, by its index, and their size in it


class Budget(Strict):
    """A total size, in bits of codes or in bytes of a file, to divide among units."""

    schemes: list[Scheme]
    units: list[Unit]
    total: int

    @property
    def choices(self) -> dict[str, list[Scheme]]:
        """The schemes that each layer may get."""
        return {
            name: [self.schemes[index] for index, _ in unit.sizes]
            for unit in self.units
            for name in unit.layers
        }

    @property
    def can_be_met(self) -> bool:
        return sum(min(size for _, size in unit.sizes) for unit in self.units) <= self.total

    def after(self, done: Mapping[str, Scheme]) -> "Budget":
        """Return what is left once some layers have their schemes. Its total may be below 0."""
        units, total = [], self.total
        for unit in self.units:
            if unit.layers[0] in done:
                sizes = {self.schemes[index]: size for index, size in unit.sizes}
                total -= sizes.get(done[unit.layers[0]], self.total + 1)
            else:
                units.append(unit)
        return Budget(schemes=self.schemes, units=units, total=total)


def mean_block_bits(schemes: Mapping[str, Scheme], targets: Mapping[str, Target]) -> float | None:
    """Return the mean bits of a code in the quantized layers of the blocks, if there are any."""
    names = [name for name in schemes if targets[name].block]
    if not names:
        return None
    return fmean((schemes[name].bits for name in names), [targets[name].size for name in names])
