"""Codes to bytes and back.

Codes are shifted to start at 0 and become the digits, lowest first, of little-endian words
in base `levels`. For whole widths that is a plain bit stream; ternary codes go five to a byte.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from bitfold.quant.scheme import Scheme


def pack(codes: Tensor, scheme: Scheme) -> Tensor:
    word_codes, word_bytes = scheme.word
    digits = (codes.flatten().to(torch.int16) - scheme.lo).to(torch.uint8)
    digits = pad(digits, (0, -digits.numel() % word_codes)).view(-1, word_codes)
    words = digits.new_zeros(len(digits), dtype=torch.uint8 if word_bytes == 1 else torch.int64)
    for place in range(word_codes):
        words.add_(digits[:, place], alpha=scheme.levels**place)
    return words.view(torch.uint8).view(len(words), -1)[:, :word_bytes].flatten()


def unpack(packed: Tensor, scheme: Scheme, shape: tuple[int, ...]) -> Tensor:
    word_codes, word_bytes = scheme.word
    words = packed
    if word_bytes > 1:
        words = pad(packed.view(-1, word_bytes), (0, 8 - word_bytes)).view(torch.int64).flatten()
    if scheme.levels == 3:
        places = [words // 3**place % 3 for place in range(word_codes)]
    else:
        places = [
            (words >> place * scheme.width) & scheme.levels - 1 for place in range(word_codes)
        ]
    digits = torch.stack([place.to(torch.uint8) for place in places], dim=1).flatten()
    return (digits[: math.prod(shape)].to(torch.int16) + scheme.lo).to(torch.int8).view(shape)
