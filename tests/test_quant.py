"""Grids, packing, ranges and GPTQ, against plain arithmetic and dense algebra."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bitfold.core.gptq import compensate, factorize
from bitfold.core.hessians import Gram
from bitfold.formats import uniform
from bitfold.formats.grid import fit, grouped, round_to_codes
from bitfold.formats.packing import pack, unpack
from bitfold.formats.positions import PositionStorage, loftq
from bitfold.formats.scheme import Scheme, Search
from bitfold.formats.uniform import Uniform, storable_scale
from bitfold.formats.weight import QuantizedWeight

seeds = st.integers(0, 2**31)


@st.composite
def schemes(draw):
    bits = draw(st.sampled_from([1, 1.58, 2, 3, 4, 5, 6, 7, 8]))
    kind = "midrise" if bits == 1 else draw(st.sampled_from(["plain", "midrise", "asymmetric"]))
    kind = "plain" if bits == 1.58 else kind
    group = draw(st.sampled_from([None, "tensor", 4, 8]))
    return Scheme(bits, group, kind != "asymmetric", kind == "midrise")


def random(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@given(schemes(), st.integers(1, 70), seeds)
def test_packing_round_trips_at_its_stated_size(scheme, count, seed):
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randint(scheme.lo, scheme.hi + 1, (count,), generator=generator)
    packed = pack(codes, scheme)
    assert unpack(packed, scheme, (count,)).tolist() == codes.tolist()
    assert packed.nbytes == scheme.packed_bytes(count)


@pytest.mark.parametrize("bits", [1, 1.58, 2, 3, 4, 5, 6, 7, 8])
def test_packed_bytes_are_the_digits_of_one_number(bits):
    scheme = Scheme(bits)
    count, size = scheme.word
    codes = [scheme.hi - (3 * index) % scheme.levels for index in range(count)]
    number = sum((code - scheme.lo) * scheme.levels**place for place, code in enumerate(codes))
    assert bytes(pack(torch.tensor(codes), scheme).tolist()) == number.to_bytes(size, "little")
    assert 8 * size / count == (1.6 if bits == 1.58 else bits)


@given(schemes(), seeds, st.sampled_from([1e-7, 1e-3, 1.0, 50.0]))
def test_rounding_picks_the_nearest_level(scheme, seed, size):
    weight = random(seed, 5, 16) * size
    grid = uniform.lp_search(weight, scheme, 2.4)
    codes = torch.arange(scheme.lo, scheme.hi + 1).double()
    zero = (-0.5 if scheme.midrise else 0) if scheme.symmetric else grid.zero[..., None]
    levels = grid.scale.double()[..., None] * (codes - zero)
    distance = (grouped(weight, scheme)[..., None] - levels[:, :, None]).abs().amin(-1)
    rounded = grouped(grid.nearest(weight), scheme).double()
    assert (rounded[..., None] == levels[:, :, None]).any(-1).all()
    slack = 1e-4 * grid.scale.abs()[..., None]
    assert ((rounded - grouped(weight, scheme)).abs() <= distance + slack).all()


@given(schemes(), seeds)
def test_a_stored_weight_comes_back_and_rounds_to_itself(scheme, seed):
    weight = random(seed, 3, 8)
    weight[0] = 0
    grid = uniform.min_max(weight, scheme)
    tensors = QuantizedWeight.from_positions(grid.positions(weight), grid).stored
    values = QuantizedWeight(scheme, (3, 8), tensors).dequantize()
    assert values.equal(grid.nearest(weight))
    assert values.equal(grid.nearest(values))
    assert sum(tensor.nbytes for tensor in tensors.values()) == scheme.nbytes(3, 8)


@given(st.floats(-(2.0**20), 2.0**20, width=32))
def test_a_scale_and_its_half_are_float16(value):
    scale = storable_scale(torch.tensor(value), Scheme(4))
    assert 0 < abs(scale) < float("inf")
    assert scale.half().float() == scale
    assert (scale / 2).half().float() == scale / 2


def test_min_max_follows_its_formulas():
    weight = torch.tensor([[-0.5, 0.25, 1.75, 3.25]])
    assert uniform.min_max(weight, Scheme(2)).scale == 3.25
    asymmetric = uniform.min_max(weight, Scheme(4, symmetric=False))
    assert (asymmetric.scale, asymmetric.zero) == (0.25, -6)
    assert uniform.min_max(torch.arange(101.0)[None], Scheme(2), percentile=90).scale == 90


@given(schemes(), seeds, st.sampled_from([2.0, 2.4, 4.0]))
def test_lp_search_is_never_worse_than_min_max(scheme, seed, power):
    weight = random(seed, 4, 16)

    def error(grid):
        return grouped((grid.nearest(weight) - weight).abs() ** power, scheme).sum(-1)

    searched = error(uniform.lp_search(weight, scheme, power))
    assert (searched <= error(uniform.min_max(weight, scheme)) * (1 + 1e-5)).all()


def test_signed_search_uses_every_level_and_heeds_importance():
    weight, scheme = random(0, 64, 64), Scheme(3, 32)
    importance = torch.ones(64).index_fill(0, torch.arange(0, 64, 8), 100)
    plain, weighted = (uniform.signed_search(weight, scheme, i) for i in (None, importance))

    def error(grid, by=1):
        return ((grid.nearest(weight) - weight).square() * by).sum()

    assert (plain.scale < 0).any()
    assert error(plain) < error(uniform.lp_search(weight, scheme, 2))
    assert error(weighted, importance) < error(plain, importance)


def test_gram_is_x_transposed_x():
    inputs, gram = random(0, 50, 900), Gram.zeros(900, torch.device("cpu"))
    for part in inputs.split(20):
        gram.add(part)
    torch.testing.assert_close(gram.matrix(), inputs.T @ inputs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "scheme", [Scheme(3, 32), Scheme(2, None, False), Scheme(4, "tensor"), Scheme.named("IQ4_NL")]
)
def test_gptq_equals_optimal_brain_surgery_with_a_dense_inverse(scheme):
    inputs = random(0, 400, 160) @ (torch.eye(160) + 0.05 * random(1, 160, 160))
    hessian, weights = inputs.T @ inputs, [random(2, 3, 160), random(3, 2, 160)]
    grids = [fit(weight, scheme, Search("minmax")) for weight in weights]
    solved = compensate(weights, grids, factorize(hessian, 0.01))

    for weight, grid, positions in zip(weights, grids, solved, strict=True):
        work = weight.double()
        inverse = (hessian + 0.01 * hessian.diagonal().mean() * torch.eye(160)).double().inverse()
        for i in hessian.diagonal().argsort(descending=True):
            error = work[:, i] - grid.nearest(work.float())[:, i]
            work -= torch.outer(error / inverse[i, i], inverse[i])
            inverse -= torch.outer(inverse[:, i], inverse[i]) / inverse[i, i]
        ours = grid.decode(round_to_codes(positions, scheme))
        assert ours.equal(grid.nearest(work.float()))
        assert (inputs @ (ours - weight).T).norm() < (
            inputs @ (grid.nearest(weight) - weight).T
        ).norm()


@pytest.mark.parametrize("inputs", [random(0, 1, 16), random(0, 64, 16) * (torch.arange(16) > 0)])
def test_a_singular_hessian_raises_the_damping_and_counts_it(inputs):
    feedback = factorize(inputs.T @ inputs, damping=0.0)
    assert feedback.retries > 0
    assert feedback.weights.isfinite().all()


@given(schemes(), st.sampled_from(["fixed", "integer", "float32", "float16", "bfloat16"]), seeds)
def test_storing_positions_keeps_their_codes(scheme, storage, seed):
    positions = random(seed, 4, 16) * scheme.levels / 3
    positions[0] = positions[0].round() + 0.5 - 1e-4
    form = PositionStorage(storage, scheme, (4, 16))
    loaded = form.load(form.store(positions))
    assert round_to_codes(loaded, scheme).equal(round_to_codes(positions, scheme))
    if storage != "integer" and scheme.width <= 4:
        assert (loaded - positions.clamp(scheme.lo, scheme.hi)).abs().max() <= 1 / 16


def test_loftq_moves_rounding_error_into_the_adapter():
    positions, scheme = random(0, 32, 32).clamp(-4, 3), Scheme(3)
    a, b = loftq(positions, scheme, rank=8)
    left = positions - a @ b - round_to_codes(positions - a @ b, scheme)
    assert left.norm() < 0.7 * (positions - positions.round()).norm()


def test_a_binary_grid_takes_zero_as_positive():
    grid = Uniform(Scheme(1, midrise=True), torch.ones(1, 1))
    assert grid.nearest(torch.tensor([[0.0, -0.0, -0.1]])).tolist() == [[0.5, 0.5, -0.5]]
