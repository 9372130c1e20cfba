"""The descent after GPTQ, against the loss itself in float64."""

from dataclasses import replace
from itertools import product

import pytest
import torch

from bitfold import devices
from bitfold.core import descent
from bitfold.core.rounder import Rounder
from bitfold.formats.grid import quantize, round_to_codes
from bitfold.formats.scheme import TYPES, Scheme, Search
from bitfold.formats.uniform import signed_search
from bitfold.formats.weight import QuantizedWeight
from tests.solving import moments

UNIFORM = [Scheme(2, 8), Scheme(3, None, False), Scheme(2, "tensor"), Scheme(1, 8, midrise=True)]
SCALAR = [s for s in map(Scheme.named, TYPES) if not s.has_codebook and s.width < 8]


def losses(weight, grid, positions, hessian):
    error = (grid.decode(round_to_codes(positions, grid.scheme)) - weight).double()
    return (error @ hessian.double() * error).sum(1)


@pytest.mark.parametrize("scheme", [*UNIFORM, Scheme.named("IQ4_NL"), Scheme.named("Q4_1")])
def test_it_moves_as_a_search_that_tries_every_move_does(scheme, monkeypatch):
    monkeypatch.setattr(descent, "STILL_MOVING", 0)
    monkeypatch.setattr(devices, "CPU", replace(devices.CPU, weights_per_descent=5 * 96))
    torch.manual_seed(0)
    weight, hessian = torch.randn(12, 96), moments(96)
    grid, positions = quantize(weight, scheme, Search())
    first = round_to_codes(positions, scheme)

    def loss(codes):
        return losses(weight, grid, codes, hessian)

    slopes = (weight - grid.decode(first)) @ hessian
    up, down = (round_to_codes(first + side, scheme) for side in (1, -1))
    others = up.where((grid.decode(up) - grid.decode(down)) * slopes > 0, down)
    codes, before = first, None
    while before is None or not codes.equal(before):
        flipped = first + others - codes
        tried = torch.stack([codes, *(flipped.where(one, codes) for one in torch.eye(96).bool())])
        best = torch.stack(list(map(loss, tried))).argmin(0)
        before, codes = codes, tried[best, torch.arange(12)]

    found = descent.descend(weight, grid, positions, hessian)
    assert (codes != first).sum() > 12
    assert round_to_codes(found, scheme).equal(codes)
    assert found[codes == first].equal(positions[codes == first])


@pytest.mark.parametrize("scheme", UNIFORM + SCALAR, ids=str)
def test_it_improves_on_gptq_with_weights_that_the_format_stores(scheme):
    torch.manual_seed(0)
    weight, inputs = torch.randn(16, 256), torch.randn(64, 256)
    hessian = inputs.T @ inputs / 64 + 0.3 * torch.eye(256)
    rounder = Rounder(hessian, 0.0, Search(), guided=True)
    (before,), (after,) = rounder._in_turn([weight], scheme), rounder.solve([weight], scheme)
    assert losses(weight, *after, hessian).sum() < 0.99 * losses(weight, *before, hessian).sum()
    values = after[0].decode(round_to_codes(after[1], scheme))
    assert QuantizedWeight.from_positions(after[1], after[0]).dequantize().equal(values)


@pytest.mark.parametrize("scheme", [*UNIFORM[:3], Scheme.named("IQ4_NL"), Scheme.named("Q4_1")])
def test_refitted_scales_err_less_and_the_last_is_at_its_best(scheme):
    torch.manual_seed(0)
    weight, hessian = torch.randn(12, 64), moments(64)
    before, positions = quantize(weight, scheme, Search())
    after = descent.refit(weight, before, positions, hessian)

    def loss(grid):
        return losses(weight, grid, positions, hessian).sum()

    assert loss(after) < loss(before)
    assert after.scale.equal(after.storable(after.scale))
    for row, factor in product(range(len(after.scale)), (0.995, 1.005)):
        scale = after.scale.clone()
        scale[row, -1] *= factor
        assert loss(replace(after, scale=scale)) > loss(after)


def test_at_2_bits_the_side_with_more_large_weights_gets_the_outer_level():
    weight = torch.tensor([[2.1, -2.0, -2.0, -2.0, -1.0, -1.0, 0.0, 1.0]])
    rounded = signed_search(weight, Scheme(2, 8)).nearest(weight)
    torch.testing.assert_close(rounded, weight.clamp(max=1), atol=0.15, rtol=0)
