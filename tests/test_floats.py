"""FP8, NVFP4 and MXFP4, against torch's casts and compressed-tensors."""

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, fake_quantize
from compressed_tensors.quantization.quant_args import FP4_E2M1_DATA
from compressed_tensors.quantization.utils import (
    calculate_qparams,
    compute_dynamic_scales_and_zp,
    generate_gparam,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import bitfold
from bitfold.core.equalize import aligned_gains
from bitfold.core.folds import Fold
from bitfold.core.rounder import Rounder
from bitfold.export.compressed.config import FLOAT_FORMATS, FLOAT_WEIGHTS
from bitfold.formats.floats import E2M1, E4M3
from bitfold.formats.grid import grouped, round_to_codes
from bitfold.formats.scheme import FLOAT_TYPES, Scheme, Search
from bitfold.layers.activations import FloatQuantizer
from bitfold.models.graph import sample_logits
from tests.solving import moments, stored
from tests.test_named_types import SIZES, quantized
from tests.test_quant import random, seeds
from tests.test_vllm import passes

every_type = pytest.mark.parametrize("name", FLOAT_TYPES)
CASTS = {
    E4M3: lambda values: values.clamp(-448, 448).to(torch.float8_e4m3fn).float(),
    E2M1: lambda values: FP4_E2M1_DATA.cast_to_fp4(values.clamp(-6, 6)),
}


@pytest.mark.parametrize("element", CASTS, ids=["E4M3", "E2M1"])
def test_values_round_as_the_libraries_cast_them_ties_included(element):
    half = 1 << element.width - 1
    levels = element.levels(torch.arange(-half, half).float()).unique()
    values = torch.cat([levels, (levels[1:] + levels[:-1]) / 2, random(0, 4000) ** 5])
    expected = CASTS[element](values.clone())
    assert element.nearest(values).equal(expected)
    assert element.levels(element.locate(values).round()).equal(expected)
    inside = values[-4000:][values[-4000:].abs() < element.largest].abs()
    gaps = levels.diff()[torch.bucketize(inside, levels, right=True) - 1]
    assert element.spacing(element.locate(inside)).equal(gaps)


@every_type
@settings(max_examples=12)
@given(seed=seeds, size=SIZES, feedback=st.booleans())
def test_compressed_tensors_unpacks_our_values(name, seed, size, feedback):
    torch.manual_seed(seed)
    matrix, scheme = random(seed, 5, 64) ** 5 * size, Scheme.named(name)
    weight = quantized(matrix, name)
    if feedback:
        ((grid, positions),) = Rounder(moments(64, 99), 0.01, Search(), True).solve(
            [matrix], scheme
        )
        weight = stored(grid, positions)
    theirs = QuantizationScheme(targets=[], weights=QuantizationArgs(**FLOAT_WEIGHTS[name]))
    reader = BaseCompressor.get_value_from_registry(FLOAT_FORMATS[name])
    served = weight.grid.served(weight.codes())
    assert reader.decompress(served, theirs)["weight"].float().equal(weight.dequantize())
    assert sum(t.nbytes for k, t in served.items() if "global" not in k) == scheme.nbytes(5, 64)


@every_type
def test_codes_that_training_pushed_off_the_levels_still_ship_exactly(name):
    grid = quantized(random(0, 4, 32), name).grid
    codes = round_to_codes(400 * random(1, 4, 32), grid.scheme).to(torch.int8)
    theirs = QuantizationScheme(targets=[], weights=QuantizationArgs(**FLOAT_WEIGHTS[name]))
    reader = BaseCompressor.get_value_from_registry(FLOAT_FORMATS[name])
    assert reader.decompress(grid.served(codes), theirs)["weight"].float().equal(grid.decode(codes))


@pytest.mark.parametrize(("name", "most"), [("NVFP4", 0.8), ("MXFP4", 0.99), ("FP8", 0.95)])
def test_the_search_beats_the_formats_own_rule(name, most):
    weight, arguments = 0.05 * random(0, 64, 256), QuantizationArgs(**FLOAT_WEIGHTS[name])
    overall = generate_gparam(weight.min(), weight.max()) if name == "NVFP4" else None
    groups = grouped(weight, Scheme.named(name))
    scale, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments, overall)
    usual = fake_quantize(weight, scale, None, arguments, overall)
    ours = quantized(weight, name).dequantize()
    assert 0.5 < (ours - weight).square().sum() / (usual - weight).square().sum() < most


@every_type
@pytest.mark.parametrize("size", [16.0, 19.0, 23.0, 27.0, 31.0])
def test_a_huge_weight_is_kept_however_cheap_its_column_looks(name, size):
    weight, costs = random(0, 1, 32), torch.ones(32)
    weight[0, 3], costs[3] = size, 1e-9
    assert quantized(weight, name, costs).dequantize()[0, 3] >= 0.75 * size


@pytest.mark.parametrize("name", ["NVFP4", "MXFP4"])
@given(seed=seeds, size=st.floats(50, 5000))
def test_a_gain_puts_a_dominant_weight_on_a_level(name, seed, size):
    weight, gains = random(seed, 512, 32), 1 + random(seed + 1, 40).abs()
    weight[5, 3], weight[:, 4] = -size, 0
    moved = aligned_gains(gains, torch.ones(512), Fold("", 40, torch.arange(8, 40)), weight)
    assert set((moved != gains).nonzero().flatten().tolist()) <= {11}
    assert 0.79 < moved[11] / gains[11] < 1.21
    weight *= moved[8:]
    costs = torch.ones(32).index_fill(0, torch.tensor(3), 1e4)  # as its inputs are huge too
    torch.testing.assert_close(quantized(weight, name, costs).dequantize()[5, 3], weight[5, 3])


@every_type
@given(seed=seeds)
@settings(max_examples=10)
def test_activations_round_as_in_compressed_tensors(name, seed):
    values, quantizer = random(seed, 2, 6, 64) ** 5, FloatQuantizer(name, static=False)
    values[0, 0] = 0
    quantizer.observing = True
    quantizer(values / 2)
    quantizer.observing = False
    own = {"strategy": "token"} if name == "FP8" else {}
    arguments = QuantizationArgs(**FLOAT_WEIGHTS[name] | own | {"dynamic": True})
    overall = quantizer.stored().get("global_scale")
    scale, zero = compute_dynamic_scales_and_zp(values, arguments, None, overall)
    assert quantizer(values).equal(fake_quantize(values, scale, zero, arguments, overall))


MIXED = [{"match": "mlp", "type": "MXFP4"}, {"match": "o_proj", "type": "FP8"}]
RUNS = {
    "nearest": ({"type": "NVFP4", "layers": MIXED}, {"train.method": "none", "ptq.method": "rtn"}),
    "lora": ({"type": "NVFP4", "act_bits": 4}, {"train": {"method": "lora", "also": ["norms"]}}),
    "guided": (
        {"type": "NVFP4", "act_bits": 4, "kv_type": "FP8"},
        {"calibrate": {"init": "guided", "drift": True}, "train.also": ["norms"]},
    ),
    "qat": ({"type": "NVFP4", "layers": MIXED}, {"train.method": "qat"}),
    "MXFP4": ({"type": "MXFP4", "act_bits": 4}, {"train.method": "scales"}),
    "FP8": ({"type": "FP8", "act_bits": 8, "kv_bits": 8}, {"calibrate.init": "guided"}),
    "static": ({"type": "FP8", "act_bits": 8, "act_range": "static"}, {"train.method": "none"}),
}


@pytest.mark.usefixtures("keep_last_state")
@pytest.mark.parametrize(("quant", "changes"), RUNS.values(), ids=RUNS)
def test_each_ships_what_was_measured_and_runs_in_stock_transformers(project, quant, changes):
    formats = {"export.formats": ["compressed-tensors", "bitfold"]}
    exported = project.run({"quant": quant} | changes | formats, "export").metrics("export")
    assert [own["max_weight_error"] for own in exported.values()] == [0, 0]
    assert passes(project)
    assert exported["compressed_tensors"]["widened_layers"] == 0
    folder = project.artifact("export/compressed-tensors")
    dtype = "float32" if quant["type"] == "FP8" else "auto"  # FP4 runs only in bfloat16.
    stock = sample_logits(AutoModelForCausalLM.from_pretrained(folder, dtype=dtype))
    measured = sample_logits(bitfold.load(project.artifact("export/bitfold")).model)
    # In bfloat16, 4-bit activations often round the other way.
    assert (stock - measured).norm() < (0.4 if quant.get("act_bits") == 4 else 0.05) * stock.norm()
    if "kv_type" in quant or "kv_bits" in quant:
        assert load_file(folder / "model.safetensors")["model.layers.1.self_attn.v_scale"] > 0


@pytest.mark.parametrize("name", ["FP8", "MXFP4"])
def test_experts_ship_in_the_types_that_transformers_reads_them_in(new_project, name):
    project = new_project("qwen3_moe").run({"quant.type": name, "train.method": "none"}, "export")
    assert passes(project)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"quant": {"type": "FP8", "act_bits": 4}}, "beside FP8 weights it can be 8"),
        ("llama", {"quant": {"type": "MXFP4", "act_bits": 4, "act_range": "static"}}, "be dynamic"),
        ("llama", {"quant": {"kv_type": "FP8", "kv_bits": 4}}, "FP8 has 8 bits"),
        ("llama", {"quant.type": "NVFP4", "export.formats": ["gguf"]}, "no type NVFP4"),
        ("llama", {"quant.layers": [{"match": "mlp", "type": "NVFP4"}]}, "round .* to bfloat16"),
        ("gpt2", {"quant.type": "FP8"}, "cannot run FP8 in gpt2"),
        ("qwen3_moe", {"quant.type": "NVFP4"}, "global scales of experts"),
    ],
)
def test_what_cannot_work_is_refused_first(new_project, family, changes, message):
    with pytest.raises(bitfold.BitfoldError, match=message):
        new_project(family).run(changes, "resolve")
