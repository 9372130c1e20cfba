"""Every row of the table of types, against the gguf package and ggml's own encoder."""

import ctypes
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bitfold
from bitfold.formats.grid import fit, grouped, round_to_codes
from bitfold.formats.scheme import TYPES, Scheme, Search
from bitfold.formats.weight import QuantizedWeight
from bitfold.methods.qat import weights_at
from tests.test_gguf import needs_llama_cpp
from tests.test_quant import random, seeds
from tests.tiny import save_model

pytestmark = pytest.mark.parametrize("name", TYPES)
SIZES = st.sampled_from([0.0, 1e-7, 1e-2, 50.0])


def quantized(weight, name, importance=None):
    grid = fit(weight, Scheme.named(name), Search(), importance)
    return QuantizedWeight.from_positions(grid.positions(weight), grid)


@given(seed=seeds, size=SIZES)
def test_the_gguf_package_decodes_our_blocks_to_our_values(name, seed, size):
    weight = quantized(random(seed, 3, 256) ** 3 * size, name)
    kind, data = weight.grid.ggml(weight.codes())
    decoded = gguf.quants.dequantize(data.numpy(), gguf.GGMLQuantizationType[kind])
    stored = QuantizedWeight.from_tensors(weight.tensors(), Scheme.named(name), weight.shape)
    assert kind == name
    assert torch.tensor(decoded).equal(weight.dequantize())
    assert stored.dequantize().equal(weight.dequantize())
    sizes = data.nbytes, sum(tensor.nbytes for tensor in weight.tensors().values())
    assert sizes == (Scheme.named(name).nbytes(3, 256),) * 2


@given(seed=seeds, size=SIZES)
def test_rounding_a_position_gives_the_nearest_value(name, seed, size):
    weight = random(seed, 2, 256) * size
    grid = fit(0.7 * weight, scheme := Scheme.named(name), Search())
    every = [grid.decode(torch.full_like(weight, code)) for code in range(scheme.lo, scheme.hi + 1)]
    distance = (torch.stack(every) - weight).abs().amin(0)
    excess = grouped((grid.nearest(weight) - weight).abs() - distance, scheme)
    assert (excess <= 1e-4 * grid.scale.abs()[..., None]).all()


def test_the_weights_at_some_positions_have_those_positions(name):
    grid = fit(random(0, 4, 256), scheme := Scheme.named(name), Search())
    positions = (3 * random(1, 4, 256)).clamp(scheme.lo, scheme.hi)
    found = grid.positions(weights_at(positions, grid))
    torch.testing.assert_close(found, positions, atol=1e-5, rtol=0)
    assert round_to_codes(found, scheme).equal(round_to_codes(positions, scheme))


def ggml_rounds(weight, name, importance):
    folder = Path(shutil.which("llama-quantize")).resolve().parents[1] / "lib"
    if not (found := sorted(folder.glob("libggml-base.*"))):
        pytest.skip("this llama.cpp has no shared library")
    kind, (rows, columns) = gguf.GGMLQuantizationType[name], weight.shape
    data = np.zeros((rows, Scheme.named(name).nbytes(1, columns)), np.uint8)
    source, target, costs = map(
        ctypes.c_void_p, (weight.data_ptr(), data.ctypes.data, importance.data_ptr())
    )
    sizes = map(ctypes.c_int64, (0, rows, columns))
    ctypes.CDLL(str(found[0])).ggml_quantize_chunk(int(kind), source, target, *sizes, costs)
    return torch.tensor(gguf.quants.dequantize(data, kind))


@needs_llama_cpp
@pytest.mark.parametrize("spread", [0, 1], ids=["flat", "uneven"])
def test_our_error_is_no_more_than_that_of_ggmls_encoder(name, spread):
    weight, importance = 0.05 * random(0, 64, 512), (spread * random(1, 512)).exp()
    ours, theirs = (
        quantized(weight, name, importance).dequantize(),
        ggml_rounds(weight, name, importance),
    )
    ours, theirs = (((found - weight).square() * importance).sum() for found in (ours, theirs))
    assert 0.5 * theirs < ours <= theirs


@pytest.mark.parametrize(
    "changes",
    [
        *({"train.method": "none", "ptq.method": solver} for solver in ("rtn", "gptq", "guided")),
        *({"train.method": method} for method in ("scales", "lr_qat", "qat", "sparse_qat", "lora")),
        {"train.method": "scales", "calibrate.init": "guided", "train.also": ["norms"]},
        {"train.method": "qat", "calibrate.init": "rtn"},
    ],
    ids=str,
)
def test_every_solver_and_method_ships_what_was_measured(project, name, changes, keep_last_state):
    formats = ["gguf", "dense", "bitfold"]
    project.run(changes | {"quant.type": name, "export.formats": formats}, "export")
    exported = project.metrics("export")
    assert [exported[key]["max_weight_error"] for key in formats] == [0, 0, 0]
    assert exported["gguf"]["widened_layers"] == 0
    assert project.metrics("fuse")["max_logit_error"] < 2e-5
    assert (
        project.metrics("ptq")["bits_per_weight"] == 8 * TYPES[name].block_bytes / TYPES[name].block
    )
    tensors = gguf.GGUFReader(project.artifact("export/gguf/model.gguf")).tensors
    assert [tensor.tensor_type.name for tensor in tensors].count(name) == 14
    up = next(tensor for tensor in tensors if tensor.name == "blk.0.ffn_up.weight")
    loaded = bitfold.load(project.artifact("export/bitfold")).model.model.layers[0].mlp.up_proj
    assert loaded.weight.equal(torch.tensor(gguf.quants.dequantize(up.data, up.tensor_type)))


def test_each_solver_beats_the_one_before_and_training_helps(project, name):
    shared = {"quant.type": name, "export.formats": [], "calibrate.samples": 64}
    shared["perplexity.max_windows"] = 100  # The last two are a few percent apart.

    def kl(solver):
        changes = shared | {"train.method": "none", "ptq.method": solver}
        return project.run(changes, "perplexity").metrics("perplexity")["kl"]

    assert kl("guided") < kl("gptq") < kl("rtn")
    trained = project.run(shared | {"train": {"method": "scales", "steps": 24}}, "train")
    assert trained.metrics("train")["loss"] < trained.metrics("train")["initial_loss"]


def test_rules_mix_it_with_uniform_grids_and_rows_that_do_not_divide_are_named(
    project, name, tmp_path
):
    rules = [{"match": "mlp", "type": name}, {"match": "embeddings", "bits": 8}]
    project.run({"quant.layers": rules, "export.formats": ["gguf"]}, "export")
    tensors = gguf.GGUFReader(project.artifact("export/gguf/model.gguf")).tensors
    kinds = [tensor.tensor_type.name for tensor in tensors]
    assert [kinds.count(kind) for kind in (name, "Q4_0", "Q8_0")] == [6, 8, 1]
    odd = save_model(tmp_path / "odd", intermediate_size=48)
    with pytest.raises(bitfold.BitfoldError, match=r"do not divide the rows of .*down_proj \(48\)"):
        project.run({"model.name": str(odd), "quant.type": name}, "resolve")
