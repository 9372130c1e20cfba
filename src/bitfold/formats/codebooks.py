"""ggml's codebook types: a few weights take one entry of magnitudes together, and a sign each.

The codebooks are Iwan Kawrakow's, and are read from the gguf package. Here each weight has its
own code, as in any other format. The entries' numbers are found again when a file is written.
"""

from collections.abc import Mapping
from functools import cache
from typing import ClassVar, Self

import torch
from torch import Tensor

from bitfold.devices import traits
from bitfold.errors import BitfoldError
from bitfold.formats.blocks import by_trial
from bitfold.formats.grid import Grid
from bitfold.formats.packing import bit_fields
from bitfold.formats.scheme import Scheme
from bitfold.formats.tables import REACH, Table, look_up


@cache
def _entries(name: str, device: torch.device) -> Tensor:
    from gguf import quants

    kind = getattr(quants, name)
    kind.init_grid()
    with torch.inference_mode(False):
        return torch.tensor(kind.grid, device=device).flatten(0, -2)


def _least(scores: Tensor) -> Tensor:
    # numpy's argmin uses vector instructions, and is several times faster than torch's.
    return torch.from_numpy(scores.numpy().argmin(-1)) if scores.is_cpu else scores.argmin(-1)


def _mirrored(*magnitudes: int) -> tuple[int, ...]:
    return (*(-magnitude for magnitude in reversed(magnitudes)), *magnitudes)


class Codebook(Table):
    factors = range(1, 32, 2)
    vector = 8
    trial_count = 4
    typical: ClassVar[float]  # the level that suits a group's root mean square
    divisor: ClassVar[int]  # ggml stores this many times the block's scale
    even_signs: ClassVar[bool] = False  # Eight signs are stored in seven bits.

    @classmethod
    def usual(cls, groups: Tensor, scheme: Scheme) -> tuple[Tensor, None]:
        # Go half way to the scale that the group's largest weight needs, if that is larger.
        largest = max(level for level in cls.levels if level < REACH)
        bulk = groups.square().mean(-2).sqrt_() / cls.typical
        return bulk.maximum((bulk + groups.abs().amax(-2) / largest) / 2), None

    def trials(self, groups: Tensor) -> Self:
        usual = self.usual(groups, self.scheme)[0]
        steps = by_trial(tuple(range(1 - self.trial_count, self.trial_count, 2)), usual)
        return self.with_scales(usual + steps * self.scale)

    def nearest_levels(self, units: Tensor, costs: Tensor) -> Tensor:
        entries = _entries(self.scheme.type or "", units.device)
        count, entry_size = units.shape[-1], entries.shape[1]
        vectors = units.reshape(-1, 8, count)
        costs = costs.reshape(-1, 8, 1)
        signs = torch.ones_like(vectors).copysign_(vectors)
        weighted = vectors.abs().mul_(costs)
        if self.even_signs:  # Where the negative signs are odd in number, flip the cheapest sign.
            cheapest = weighted.min(1, keepdim=True).indices
            parity = signs.prod(1, keepdim=True)
            for tensor in (signs, weighted):
                tensor.scatter_(1, cheapest, tensor.gather(1, cheapest) * parity)
        # Half of an entry's error is ½ Σ c·g² - Σ c·|w|·g, and a term that all entries share.
        weighted = weighted.view(-1, entry_size, count).mT
        weighted = torch.cat([weighted, torch.ones_like(weighted[..., :1])], -1)
        squares = costs.reshape(-1, 1, entry_size) @ entries.T.square() / 2
        terms = torch.cat([-entries.T.expand(len(squares), -1, -1), squares], 1)
        step = max(1, traits(units.device).scores_per_search // (len(squares) * len(entries)))
        chosen = torch.cat([_least(part @ terms) for part in weighted.split(step, 1)], 1)
        return signs.mul_(look_up(entries, chosen).mT.reshape(signs.shape)).view(units.shape)

    def storable(self, scale: Tensor) -> Tensor:
        return super().storable(scale * self.divisor) / self.divisor

    def tensors(self) -> dict[str, Tensor]:
        return super().tensors() | {"scale": (self.stored_scale() * self.divisor).half()}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], scheme: Scheme) -> Grid:
        return super().from_tensors(
            {**tensors, "scale": tensors["scale"].float() / cls.divisor}, scheme
        )

    def parts(self, codes: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return each block's float16, 4-bit factors, entry numbers and sign bytes."""
        levels = self.level_(codes.float() + self.scheme.lo)
        entries = _entries(self.scheme.type or "", codes.device)
        digits = 128 ** torch.arange(entries.shape[1])
        known, numbers = (entries.long() * digits).sum(-1).sort()
        keys = (levels.abs().view(len(codes), -1, len(digits)).long() * digits).sum(-1)
        places = torch.searchsorted(known, keys).clamp_(max=len(known) - 1)
        odd = self.even_signs and bool(((levels < 0).view(-1, 8).sum(-1) % 2).any())
        if odd or not known[places].equal(keys):
            raise BitfoldError(f"these codes are not entries of {self.scheme.type}'s codebook")
        block = self.by_block()
        return (
            block["scale"],
            block["factor"] >> 1,
            numbers[places],
            bit_fields(levels < 0, 1).long(),
        )


def _little_endian(words: Tensor, size: int) -> Tensor:
    return torch.stack([words >> 8 * place for place in range(size)], -1).to(torch.uint8)


def _signs_and_factor(signs: Tensor, factors: Tensor) -> Tensor:
    """Pack four bytes for each 32 weights: four times seven signs, and the factor on top."""
    fields = torch.cat([(signs & 127).view(len(signs), -1, 4), factors[..., None]], -1)
    return _little_endian((fields << 7 * torch.arange(5)).sum(-1), 4)


class Iq2Xxs(Codebook):
    levels = (-REACH, *_mirrored(8, 25, 43), REACH)  # Two codes are spare.
    typical, divisor, even_signs = 25.0, 8, True

    def fields_of_block(self, codes: Tensor) -> list[Tensor]:
        scale, factors, numbers, signs = self.parts(codes)
        entries = numbers.view(len(codes), -1, 4).to(torch.uint8)
        return [scale, torch.cat([entries, _signs_and_factor(signs, factors)], -1).flatten(1)]


class Iq2Xs(Iq2Xxs):
    def fields_of_block(self, codes: Tensor) -> list[Tensor]:
        scale, factors, numbers, signs = self.parts(codes)
        words = _little_endian(numbers | (signs & 127) << 9, 2)
        return [scale, words.flatten(1), bit_fields(factors, 4)]


class Iq2S(Iq2Xxs):
    even_signs = False

    def fields_of_block(self, codes: Tensor) -> list[Tensor]:
        scale, factors, numbers, signs = self.parts(codes)
        low, high = bit_fields(numbers, 8), bit_fields(numbers >> 8, 2)
        return [scale, low, bit_fields(signs, 8), high, bit_fields(factors, 4)]


class Iq3Xxs(Codebook):
    levels = _mirrored(4, 12, 20, 28, 36, 44, 52, 62)
    typical, divisor, even_signs = 28.0, 4, True
    trial_count = 6

    def fields_of_block(self, codes: Tensor) -> list[Tensor]:
        scale, factors, numbers, signs = self.parts(codes)
        return [scale, bit_fields(numbers, 8), _signs_and_factor(signs, factors).flatten(1)]


class Iq3S(Codebook):
    levels = _mirrored(*range(1, 16, 2))
    typical, divisor = 6.6, 1

    def fields_of_block(self, codes: Tensor) -> list[Tensor]:
        scale, factors, numbers, signs = self.parts(codes)
        low, high = bit_fields(numbers, 8), bit_fields(numbers >> 8, 1)
        return [scale, low, high, bit_fields(signs, 8), bit_fields(factors, 4)]
