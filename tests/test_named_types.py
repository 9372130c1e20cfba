"""Every row of the table of types, against the gguf package and ggml's own encoder."""

from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import bitfold
from benchmarks.ggml import ggml_rounds, library
from bitfold.core.gptq import compensate, factorize, importance
from bitfold.core.grouped import factorize_groups, solve_groups
from bitfold.formats.grid import fit, grouped, quantize, round_to_codes
from bitfold.formats.scheme import GGML_TYPES, Scheme, Search
from bitfold.formats.weight import QuantizedWeight
from bitfold.layers.linear import Linear
from bitfold.layers.rounded import Scales
from bitfold.methods.qat import weights_at
from bitfold.methods.scales import FrozenCodesWeight
from tests.solving import moments, stored
from tests.test_gguf import llama, needs_llama_cpp
from tests.test_quant import random, seeds
from tests.tiny import save_model

SCALAR = [name for name, kind in GGML_TYPES.items() if not kind.codebook]
SIZES = st.sampled_from([0.0, 1e-7, 1e-2, 50.0])
LAYERS = [
    f"layers.{n}.*.{kind}_proj"
    for kind in ("q", "k", "v", "o", "gate", "up", "down")
    for n in range(3)
]
every_type, scalar_types = (
    pytest.mark.parametrize("name", names) for names in (GGML_TYPES, SCALAR)
)


def quantized(weight, name, importance=None):
    grid, positions = quantize(weight, Scheme.named(name), Search(), importance)
    return stored(grid, positions)


def solved(weight, name, hessian):
    scheme = Scheme.named(name)
    grid, positions = solve_groups(weight, scheme, factorize_groups(hessian, 0.0, scheme), Search())
    return stored(grid, positions)


@every_type
@settings(max_examples=12)
@given(seed=seeds, size=SIZES, shift=st.sampled_from([0, 9]), feedback=st.booleans())
def test_the_gguf_package_decodes_our_blocks_to_our_values(name, seed, size, shift, feedback):
    torch.manual_seed(seed)
    matrix = (random(seed, 3, 256) ** 3 + shift) * size
    weight = solved(matrix, name, moments(256, 400)) if feedback else quantized(matrix, name)
    data = weight.grid.ggml(weight.codes())
    decoded = gguf.quants.dequantize(data.numpy(), gguf.GGMLQuantizationType[name])
    assert data.nbytes == Scheme.named(name).nbytes(3, 256)
    assert torch.tensor(decoded).equal(weight.dequantize())
    assert weight.rows(torch.tensor([2, 0])).equal(weight.dequantize()[[2, 0]])


@scalar_types
@settings(max_examples=12)
@given(seed=seeds, size=SIZES)
def test_rounding_a_position_gives_the_nearest_value(name, seed, size):
    weight = random(seed, 2, 256) * size
    grid = fit(0.7 * weight, scheme := Scheme.named(name), Search())
    every = [grid.decode(torch.full_like(weight, code)) for code in range(scheme.lo, scheme.hi + 1)]
    distance = (torch.stack(every) - weight).abs().amin(0)
    excess = grouped((grid.nearest(weight) - weight).abs() - distance, scheme)
    assert (excess <= 1e-4 * grid.scale.abs()[..., None]).all()


@scalar_types
def test_the_weights_at_some_positions_have_those_positions(name):
    grid = fit(random(0, 4, 256), scheme := Scheme.named(name), Search())
    positions = (3 * random(1, 4, 256)).clamp(scheme.lo, scheme.hi)
    found = grid.positions(weights_at(positions, grid))
    torch.testing.assert_close(found, positions, atol=1e-5, rtol=0)
    assert round_to_codes(found, scheme).equal(round_to_codes(positions, scheme))


@pytest.mark.parametrize("name", [name for name in GGML_TYPES if name not in SCALAR])
def test_codes_that_no_codebook_holds_are_never_written(name):
    weight = quantized(random(0, 1, 256), name)
    with pytest.raises(bitfold.BitfoldError, match="not entries"):
        weight.grid.ggml(torch.full_like(weight.codes(), weight.grid.scheme.hi))


@pytest.mark.skipif(not library(), reason="needs llama.cpp with its shared libraries")
@every_type
@pytest.mark.parametrize("spread", [0, 1], ids=["flat", "uneven"])
def test_our_error_is_no_more_than_that_of_ggmls_encoder(name, spread):
    weight, costs = 0.05 * random(0, 64, 512), (spread * random(1, 512)).exp()
    both = quantized(weight, name, costs).dequantize(), ggml_rounds(weight, name, costs)
    ours, theirs = (((found - weight).square() * costs).sum() for found in both)
    assert 0.5 * theirs < ours <= theirs


@every_type
def test_each_weight_is_rounded_from_its_best_value_given_those_before(name):
    torch.manual_seed(0)
    weight, hessian, scheme = torch.randn(16, 256), moments(256, 400), Scheme.named(name)
    feedback = factorize_groups(hessian, 0.0, scheme)
    grid, positions = solve_groups(weight, scheme, feedback, Search())
    error = grid.decode(round_to_codes(positions, scheme)) - weight
    nearest = quantized(weight, name, hessian.diagonal()).dequantize() - weight
    assert (error @ hessian * error).sum() < 0.2 * (nearest @ hessian * nearest).sum()
    for place in () if scheme.has_codebook else (0, 5, 27, 32, 109, 255):
        done, free = feedback.columns.order.tensor_split([place])
        exact, best = hessian.double(), weight.clone()
        shift = error[:, done].double() @ exact[done][:, free] @ exact[free][:, free].inverse()
        best[:, free] -= shift.float()
        expected = grid.positions(best)[:, free[0]]
        torch.testing.assert_close(positions[:, free[0]], expected, atol=0.02, rtol=0)


@pytest.mark.parametrize("name", ["IQ4_XS", "Q4_K", "Q5_0"])
def test_trying_scales_under_the_feedback_beats_fixing_them_before_it(name):
    torch.manual_seed(0)
    weight, hessian = torch.randn(128, 256), moments(256, 300)
    feedback = factorize(hessian, 0.0)
    grid = fit(weight, Scheme.named(name), Search(), importance(feedback.variances))
    fixed = QuantizedWeight.from_positions(compensate([weight], [grid], feedback)[0], grid)
    errors = (found.dequantize() - weight for found in (solved(weight, name, hessian), fixed))
    ours, plain = ((error @ hessian * error).sum() for error in errors)
    assert ours < 0.95 * plain


@pytest.mark.parametrize("name", ["IQ4_NL", "Q4_1", "Q3_K", "Q4_K", "IQ2_XS"])
def test_a_blocks_scale_has_the_gradient_that_autograd_gives(name):
    weight, inputs = quantized(random(0, 4, 512), name), random(1, 6, 512)
    layer = Linear(FrozenCodesWeight(Scales(weight.grid, "log"), weight), None)
    layer(inputs).square().sum().backward()
    gains = torch.zeros(4, 512 // GGML_TYPES[name].block, 1, requires_grad=True)
    flat = replace(weight.grid, scale=0 * weight.grid.scale).decode(weight.codes())
    scaled = (weight.dequantize() - flat).view(4, -1, GGML_TYPES[name].block) * gains.exp()
    (inputs @ (scaled.flatten(1) + flat).T).square().sum().backward()
    found = layer.matrix.scales.learned.grad
    torch.testing.assert_close(found, gains.grad[..., 0], atol=0.02, rtol=1e-3)


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 3}
    return str(save_model(tmp_path_factory.mktemp("wide"), **sizes, initializer_range=0.04))


def all_at_once(model, names):
    rules = [{"match": layer, "type": name} for layer, name in zip(LAYERS, names, strict=False)]
    quant = {"type": "Q4_K", "layers": [*rules, {"match": "embeddings", "type": "Q6_K"}]}
    return {"model.name": model, "quant": quant, "export.formats": ["gguf", "dense", "bitfold"]}


@pytest.mark.parametrize(
    ("names", "changes"),
    [
        *(
            (GGML_TYPES, {"train.method": "none", "ptq.method": own})
            for own in ("rtn", "gptq", "guided")
        ),
        (GGML_TYPES, {"train.method": "lora"}),
        (
            GGML_TYPES,
            {"train.method": "scales", "calibrate.init": "guided", "train.also": ["norms"]},
        ),
        (GGML_TYPES, {"train.method": "scales", "train.scales": "linear"}),
        *((SCALAR, {"train.method": method}) for method in ("lr_qat", "qat", "sparse_qat")),
        (SCALAR, {"train.method": "qat", "calibrate.init": "rtn"}),
    ],
    ids=lambda value: "" if "Q4_K" in value else str(value),
)
def test_every_solver_and_method_ships_what_was_measured(
    project, wide_model, names, changes, keep_last_state
):
    exported = project.run(all_at_once(wide_model, names) | changes, "export").metrics("export")
    assert [own["max_weight_error"] for own in exported.values()] == [0, 0, 0]
    assert exported["gguf"]["widened_layers"] == 0
    assert project.metrics("fuse")["max_logit_error"] < 2e-5
    assert set(project.metrics("ptq")["layers_by_type"]) == set(names)
    tensors = gguf.GGUFReader(project.artifact("export/gguf/model.gguf")).tensors
    assert {tensor.tensor_type.name for tensor in tensors} == {*names, "F32"}
    up = next(tensor for tensor in tensors if tensor.name == "blk.0.ffn_up.weight")
    loaded = bitfold.load(project.artifact("export/bitfold")).model.model.layers[0].mlp.up_proj
    assert loaded.weight.equal(torch.tensor(gguf.quants.dequantize(up.data, up.tensor_type)))


@needs_llama_cpp
def test_llama_cpp_unpacks_every_type_as_the_gguf_package_does(project, wide_model, tmp_path):
    project.run(all_at_once(wide_model, GGML_TYPES) | {"train.method": "none"}, "export")
    file = project.artifact("export/gguf/model.gguf")
    llama("llama-quantize", "--allow-requantize", file, tmp_path / "f32.gguf", "F32", 1)
    unpacked = {t.name: t.data for t in gguf.GGUFReader(tmp_path / "f32.gguf").tensors}
    for tensor in gguf.GGUFReader(file).tensors:
        ours = gguf.quants.dequantize(tensor.data, tensor.tensor_type)
        assert np.array_equal(unpacked[tensor.name], ours), tensor.tensor_type.name


def test_training_a_types_scales_helps(project):
    changes = {"quant.type": "IQ4_NL", "export.formats": [], "calibrate.samples": 64}
    trained = project.run(changes | {"train": {"method": "scales", "steps": 24}}, "train")
    assert trained.metrics("train")["loss"] < trained.metrics("train")["initial_loss"]


def test_rules_mix_types_with_uniform_grids(project):
    rules = [{"match": "mlp", "type": "Q5_1"}, {"match": "embeddings", "bits": 8}]
    project.run({"quant.layers": rules, "export.formats": ["gguf"]}, "export")
    tensors = gguf.GGUFReader(project.artifact("export/gguf/model.gguf")).tensors
    kinds = [tensor.tensor_type.name for tensor in tensors]
    assert [kinds.count(kind) for kind in ("Q5_1", "Q4_0", "Q8_0")] == [6, 8, 1]


def test_a_type_that_the_rows_or_the_method_cannot_take_is_refused(project, wide_model):
    with pytest.raises(
        bitfold.BitfoldError, match=r"rows of .*q_proj \(64\).* type IQ4_NL or Q4_0"
    ):
        project.run({"quant.type": "Q4_K"}, "resolve")
    with pytest.raises(bitfold.BitfoldError, match="lr_qat moves single codes, and IQ3_S rounds"):
        changes = {"model.name": wide_model, "quant.type": "IQ3_S", "export.formats": ["gguf"]}
        project.run(changes, "resolve")
