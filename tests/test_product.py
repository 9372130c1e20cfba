"""The oneDNN path of the matrix product, on any CPU, against float64 and autograd."""

import math

import pytest
import torch

from bitfold.layers import product as module
from bitfold.layers.product import affine

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
LAYOUTS = {
    "plain": lambda t: t,
    "transposed": lambda t: t.mT.contiguous().mT,
    "sliced": lambda t: torch.cat([t, t], -1)[..., : t.shape[-1]],
}


@pytest.mark.parametrize("left", LAYOUTS)
@pytest.mark.parametrize("right", LAYOUTS)
def test_values_and_gradients_in_every_layout(monkeypatch, left, right):
    monkeypatch.setattr(module, "_most_rows_for_onednn", lambda: math.inf)
    monkeypatch.setattr(module, "SMALLEST_FOR_ONEDNN", 1)
    torch.manual_seed(0)
    sources = [torch.randn(shape, requires_grad=True) for shape in ((2, 9, 20), (7, 20), (7,))]
    inputs, weight, bias = sources
    ours = affine(LAYOUTS[left](inputs), LAYOUTS[right](weight), bias)
    theirs = (inputs.double() @ weight.double().T + bias).float()
    torch.testing.assert_close(ours, theirs)
    upstream = torch.randn_like(ours)
    torch.testing.assert_close(*(torch.autograd.grad(y, sources, upstream) for y in (ours, theirs)))


def run_on(monkeypatch, name, avx512):
    cpu = {"cpu_name": name, "avx512_f": avx512}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: cpu)
    monkeypatch.setattr(module, "_most_rows_for_onednn", module._most_rows_for_onednn.__wrapped__)


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs MKL")
@pytest.mark.parametrize(
    ("name", "avx512", "batches"),
    [("AMD EPYC", True, [1, 8]), ("AMD EPYC", False, [1]), ("Intel Xeon", True, [])],
)
def test_the_cpu_and_the_rows_choose_the_library(monkeypatch, name, avx512, batches):
    run_on(monkeypatch, name, avx512)
    seen, onednn = [], module._onednn
    monkeypatch.setattr(module, "_onednn", lambda *own: seen.append(len(own[0])) or onednn(*own))
    for batch in (1, 8):
        affine(torch.randn(batch, 64, 512), torch.randn(512, 512), None)
    assert seen == [64 * batch for batch in batches]


def test_without_onednns_op_the_product_is_torchs(monkeypatch):
    run_on(monkeypatch, "AMD EPYC", avx512=True)
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    square = torch.randn(256, 256)
    assert module.product(square, square).equal(square @ square)


def test_an_export_is_checked_with_the_kernels_that_its_reader_uses(project, monkeypatch):
    settings = {"quant": {"type": "FP8", "act_bits": 8}, "train.method": "none"}
    project.run(settings, "ptq")
    monkeypatch.setattr(module, "_most_rows_for_onednn", lambda: math.inf)
    monkeypatch.setattr(module, "SMALLEST_FOR_ONEDNN", 1)
    # In a real model the last bit is enough to round some activation the other way.
    monkeypatch.setattr(module, "_onednn", lambda left, right: 1.01 * left @ right)
    exported = project.run(settings, "export").metrics("export")
    assert exported["compressed_tensors"]["max_weight_error"] == 0
