"""Hand-written gradients against autograd, and against ParetoQ's published code."""

import pytest
import torch
from gguf.quants import IQ4_NL

from bitfold.formats import grid as grids
from bitfold.formats import uniform
from bitfold.formats.positions import PositionStorage
from bitfold.formats.scheme import Scheme, Search
from bitfold.formats.uniform import Uniform, storable_scale
from bitfold.formats.weight import QuantizedWeight
from bitfold.layers.activations import DynamicQuantizer, StaticQuantizer
from bitfold.layers.linear import Linear
from bitfold.layers.rounded import Scales
from bitfold.methods.lr_qat import LowRankWeight
from bitfold.methods.qat import AnchoredWeight, LatentWeight
from bitfold.methods.scales import FrozenCodesWeight
from bitfold.methods.sparse import Blocks, SparseWeight
from bitfold.methods.sparse_qat import SparseRoundedWeight

SCHEMES = [Scheme(4, 8), Scheme(3, None, False), Scheme(1.58, 8), Scheme(1, "tensor", midrise=True)]
# IQ4_NL in groups that divide these small matrices.
TABLE = Scheme(4, 8, type="IQ4_NL")
SCHEMES.append(TABLE)
LEVELS = IQ4_NL.kvalues
LP = Search("lp", 2)
MASK = torch.tensor([[True, False, True], [False, True, False]])


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def fit(weight, scheme, search):
    if scheme != TABLE:
        return grids.fit(weight, scheme, search)
    largest = grids.grouped(weight, scheme).abs().amax(-1)
    return grids.format_of(scheme)(scheme, storable_scale(largest / 120, scheme))


def ste(value):
    return value + (value.round() - value).detach()


def clip(value, low, high):
    return torch.where((value >= low) & (value <= high), value, value.detach().clamp(low, high))


def spread(values):
    values = values.expand(16, -1)
    return values.repeat_interleave(24 // values.shape[1], 1)


def rounded(module, positions):
    """The papers' formula, in plain autograd."""
    grid = module.scales.grid(module.scales())
    codes = clip(ste(positions), grid.scheme.lo, grid.scheme.hi)
    if grid.scheme != TABLE:
        return spread(grid.scale) * (codes - offset(grid))
    # The level of the code, with the slope of the line through the levels on either side.
    levels, below = torch.tensor(LEVELS).float(), (positions.floor() + 8).clamp(0, 14).long()
    moving = levels.diff()[below] * (codes - codes.detach())
    return spread(grid.scale) * (levels[codes.detach().round().long() + 8] + moving)


def offset(grid):
    return -0.5 if grid.scheme.midrise else 0 if grid.zero is None else spread(grid.zero)


def located(weight, scale, grid):
    units = weight / spread(scale)
    if grid.scheme != TABLE:
        return units + offset(grid)
    levels = torch.tensor(LEVELS).float()
    below = (units[..., None] >= levels[1:-1]).sum(-1)
    return below - 8 + (units - levels[below]) / levels.diff()[below]


def assert_matches_autograd(module, formula):
    inputs, upstream = torch.randn(2, 5, 24, requires_grad=True), torch.randn(2, 5, 16)
    sources = [inputs, *module.parameters()]
    ours, theirs = Linear(module, None)(inputs), inputs @ formula().T
    torch.testing.assert_close(ours, theirs)
    gradients = [torch.autograd.grad(out, sources, upstream) for out in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
    assert all(gradient.any() for gradient in gradients[0])


def low_rank(scheme, mode="log", storage="fixed", rank=4):
    weight = torch.randn(16, 24)
    grid, form = fit(weight, scheme, LP), PositionStorage(storage, scheme, (16, 24))
    adapter = 0.5 * torch.randn(16, rank), torch.randn(rank, 24)
    return LowRankWeight(Scales(grid, mode), form.store(grid.positions(weight)), form, adapter, 0.5)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    ("mode", "storage"), [("log", "fixed"), ("linear", "integer"), ("fixed", "bfloat16")]
)
def test_lr_qat_gradients(scheme, mode, storage):
    module = low_rank(scheme, mode, storage)

    def formula():
        _, a, b = module.factors()
        torch.testing.assert_close(a @ b, 0.5 * module.a @ module.b, atol=5e-3, rtol=0)
        return rounded(module, module.storage.load(module.frozen) + a @ b)

    assert_matches_autograd(module, formula)


@pytest.mark.parametrize("rank", [1, 5, 32, 256])
def test_the_adapters_product_is_exact_so_no_device_can_flip_a_code(rank):
    _, a, b = low_rank(Scheme(4, 8), rank=rank).factors()
    for left, right in ((a, b), (a.abs(), b.abs()), (a.flip(1), b.flip(0))):
        assert (left @ right).double().equal(left.double() @ right.double())


def test_lr_qat_keeps_nothing_of_the_weights_size_for_backward():
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: kept.append(t.numel()) or t, lambda t: t
    ):
        Linear(low_rank(Scheme(4, 8)), None)(torch.randn(2, 24, requires_grad=True))
    assert 0 < max(kept) <= 16 * 24 / 4


@pytest.mark.parametrize("scheme", SCHEMES)
def test_scales_only_gradients(scheme):
    weight = torch.randn(16, 24)
    grid = fit(weight, scheme, LP)
    module = FrozenCodesWeight(
        Scales(grid, "log"), QuantizedWeight.from_positions(grid.positions(weight), grid)
    )
    assert_matches_autograd(module, lambda: rounded(module, grid.positions(weight)))


@pytest.mark.parametrize(
    "scheme", [Scheme(4, 8), Scheme(3, None, False), Scheme(8, "tensor"), TABLE]
)
def test_lsq_gradients(scheme):
    weight = torch.randn(16, 24)
    grid = fit(weight * 0.8, scheme, LP)
    module = LatentWeight(Scales(grid, "log"), weight)

    def formula():
        positions = located(module.latent, module.scales(), grid)
        return rounded(module, clip(positions, scheme.lo, scheme.hi))

    assert_matches_autograd(module, formula)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_anchored_gradients(scheme):
    weight = torch.randn(16, 24)
    grid = fit(weight * 0.8, scheme, LP)
    module = AnchoredWeight(Scales(grid, "log"), weight)
    module.scales.learned.data += 0.3
    assert_matches_autograd(
        module, lambda: rounded(module, located(module.latent, grid.scale, grid))
    )


@pytest.mark.parametrize(
    ("bits", "alpha", "values", "grad_weight", "grad_alpha"),
    [
        (1, 0.5, [-0.5] * 4 + [0.5] * 4, [0, 0, 3, 4, 5, 6, 0, 0], 5.65685),
        (1.58, 1, [-2 / 3] * 3 + [0] * 3 + [2 / 3] * 2, [0, 2, 3, 4, 5, 6, 7, 8], -1.82551),
        (
            2,
            1,
            [-0.75, -0.75, -0.25, -0.25, 0.25, 0.25, 0.75, 0.75],
            [0, 2, 3, 4, 5, 6, 7, 8],
            -0.29345,
        ),
        (3, 0.25, [-1, -0.75, -0.5, 0, 0, 0.25, 0.5, 0.75], [0, 2, 3, 4, 5, 6, 7, 0], 3.07819),
        (
            4,
            0.125,
            [-1, -0.75, -0.375, -0.125, 0.125, 0.25, 0.625, 0.875],
            [0, 2, 3, 4, 5, 6, 7, 0],
            6.56928,
        ),
    ],
)
def test_paretoq_check_values(bits, alpha, values, grad_weight, grad_alpha):
    """Computed with the authors' code. Only the ternary scale, 2/3, is not a float16."""
    scheme = Scheme(bits, midrise=bits in (1, 2))
    grid = Uniform(scheme, storable_scale(torch.tensor([[alpha / scheme.steps_per_alpha]]), scheme))
    weight = torch.tensor([[-1.3, -0.8, -0.42, -0.1, 0.07, 0.3, 0.62, 0.95]])
    module = LatentWeight(Scales(grid, "linear"), weight)
    outputs = Linear(module, None)(torch.eye(8)).flatten()
    outputs.backward(torch.arange(1.0, 9))
    tolerance = 2e-3 if bits == 1.58 else 1e-5
    assert outputs.tolist() == pytest.approx(values, abs=tolerance)
    assert module.latent.grad.flatten().tolist() == grad_weight
    assert module.scales.learned.grad.item() == pytest.approx(grad_alpha, abs=tolerance)


@pytest.mark.parametrize(("bits", "alpha"), [(1, 1.5), (1.58, 3), (2, 3), (3, 1), (4, 3 / 7)])
def test_paretoq_starts(bits, alpha):
    grid = uniform.paretoq_start(
        torch.tensor([[-3.0, 1, 0, 2]]), Scheme(bits, midrise=bits in (1, 2))
    )
    assert Scales(grid, "linear").learned.item() == pytest.approx(alpha, rel=1e-3)


def with_blocks(matrix, values):
    result = matrix.clone()
    for block, (row, column) in zip(values, MASK.nonzero(), strict=True):
        result[8 * row : 8 * row + 8, 8 * column : 8 * column + 8] = block
    return result


def test_block_gradients():
    weight = torch.randn(16, 24)
    module = SparseWeight(weight, Blocks(MASK, 8))
    module.values.data += 1
    assert_matches_autograd(module, lambda: with_blocks(weight, module.values))
    assert (module.fuse() != weight).equal(MASK.kron(torch.ones(8, 8, dtype=torch.bool)))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_rounded_block_gradients(scheme):
    weight = torch.randn(16, 24)
    grid = fit(weight, scheme, LP)
    positions = grid.positions(weight)
    module = SparseRoundedWeight(Scales(grid, "fixed"), positions, Blocks(MASK, 8))
    module.values.data += 0.7
    assert_matches_autograd(module, lambda: rounded(module, with_blocks(positions, module.values)))


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_each_token_is_rounded_within_its_own_range(bits):
    inputs = (torch.randn(6, 300) * torch.logspace(-3, 2, 6)[:, None]).requires_grad_()
    outputs = DynamicQuantizer(bits)(inputs)
    for row, result in zip(inputs.detach(), outputs.detach(), strict=True):
        assert len(result.unique()) <= 2**bits
        assert (row - result).abs().max() <= 0.501 * (row.max() - row.min()) / (2**bits - 1)
    assert torch.autograd.grad(outputs.sum(), inputs)[0].eq(1).all()
    assert not DynamicQuantizer(bits)(torch.zeros(1, 4)).any()


def test_a_static_range_is_a_moving_average_whose_step_learns():
    quantizer = StaticQuantizer(3).requires_grad_()
    quantizer.observing = True
    quantizer(torch.tensor([-1.0, 1.0]))
    quantizer(torch.tensor([-2.0, 6.0]))
    quantizer.observing = False
    assert quantizer.extremes.tolist() == pytest.approx([-1.1, 1.5])

    inputs, upstream = torch.randn(200, requires_grad=True), torch.randn(200)
    scale, zero = quantizer.scale_and_zero()
    expected = scale * (clip(ste(inputs / scale + zero), -4, 3) - zero)
    sources = [inputs, quantizer.log_gain]
    gradients = [torch.autograd.grad(y, sources, upstream) for y in (quantizer(inputs), expected)]
    torch.testing.assert_close(*gradients)
