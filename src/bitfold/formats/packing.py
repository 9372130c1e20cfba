"""Codes to bytes and back.

Codes are shifted to start at 0 and become the digits, lowest first, of little-endian words
in base `levels`. For a whole number of bits that is a bit stream; ternary codes go five to a byte.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from bitfold.formats.scheme import Scheme


def pack(codes: Tensor, scheme: Scheme) -> Tensor:
    word_codes, word_bytes = scheme.word
    digits = codes.flatten().to(torch.int8).view(torch.uint8) + -scheme.lo  # It wraps around.
    digits = pad(digits, (0, -digits.numel() % word_codes)).view(-1, word_codes)
    words = digits.new_zeros(len(digits), dtype=torch.uint8 if word_bytes == 1 else torch.int64)
    for place in range(word_codes):
        words.add_(digits[:, place], alpha=scheme.levels**place)
    return words.view(torch.uint8).view(len(words), -1)[:, :word_bytes].flatten()


def unpack(packed: Tensor, scheme: Scheme, shape: tuple[int, ...]) -> Tensor:
    word_codes, word_bytes = scheme.word
    if word_bytes == 1:
        words, indices = torch.arange(256, device=packed.device), packed.int()
    else:
        words = pad(packed.view(-1, word_bytes), (0, 8 - word_bytes)).view(torch.int64).flatten()
    if scheme.levels == 3:
        places = (words // 3**place % 3 for place in range(word_codes))
    else:
        places = ((words >> at * scheme.width) & scheme.levels - 1 for at in range(word_codes))
    codes = torch.stack([(place + scheme.lo).to(torch.int8) for place in places], dim=1)
    if word_bytes == 1:
        # Each byte's codes are looked up, as one integer if there is one of their size.
        sizes = {2: torch.int16, 4: torch.int32, 8: torch.int64}
        table = codes.view(sizes.get(word_codes, torch.int8)).squeeze(1)
        codes = table.index_select(0, indices).view(torch.int8)
    return codes.flatten()[: math.prod(shape)].view(shape)


def bit_fields(values: Tensor, bits: int, stride: int = 1) -> Tensor:
    """Pack the low bits of [blocks, n] integers into bytes.

    A byte holds values that are `stride` apart, the first in its lowest bits.
    """
    low = (values.to(torch.uint8) & (1 << bits) - 1).view(len(values), -1, 8 // bits, stride)
    packed = low[:, :, 0].clone()
    for place in range(1, 8 // bits):
        packed |= low[:, :, place] << place * bits
    return packed.flatten(1)


def nibbles(codes: Tensor, bits: int) -> list[Tensor]:
    """Pack 4- or 5-bit codes, counted from 0, as ggml does.

    Any fifth bits come first. Then, of each 32 codes, the codes j and j + 16 share a byte.
    """
    low = bit_fields(codes, 4, 16)
    return [bit_fields(codes >> 4, 1), low] if bits == 5 else [low]
