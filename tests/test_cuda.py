"""What only a GPU can show. Where there is one, the other tests use it too."""

from contextlib import chdir

import pytest
import torch

from bitfold.checkpoint.changes import Changes
from bitfold.checkpoint.manifest import read_manifest
from bitfold.core.rounder import Rounder
from bitfold.devices import free_bytes, using
from bitfold.errors import BitfoldError
from bitfold.formats.grid import round_to_codes
from bitfold.formats.scheme import TYPES, Scheme, Search
from bitfold.models.graph import block_layers, sample_logits
from bitfold.models.lazy import lazy_layers
from bitfold.run.evaluating import open_final
from tests.running import NO_STEP

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU"),
    pytest.mark.usefixtures("keep_last_state"),
]
SCHEMES = [*map(Scheme.named, TYPES), Scheme(4, 64), Scheme(3, 32, symmetric=False), Scheme(2)]


@pytest.mark.parametrize("precision", ["auto", "float16"])
@pytest.mark.parametrize(
    "method", ["lr_qat", "qat", "scales", "sparse_qat", "full", "lora", "qlora", "sparse"]
)
def test_mixed_precision_training_fuses_exactly_on_the_cpu(project, method, precision):
    def digests(stop):
        project.run(
            {"train": {"method": method, "precision": precision, "lr": 0.02, "steps": 16}} | stop,
            "export",
        )
        return [weight.digest() for weight in Changes.read(project.artifact("ptq")).layers.values()]

    assert digests(NO_STEP) != digests({})
    assert project.timing("train")["peak_gpu_memory_bytes"] > 0
    assert project.metrics("fuse")["max_logit_error"] < 1e-4
    assert project.metrics("export")["compressed_tensors"]["max_weight_error"] == 0


def test_a_model_that_fits_only_packed_is_evaluated_from_the_gpus_memory(project, monkeypatch):
    project.run(until="ptq")
    with chdir(project.folder):
        ref = read_manifest(project.artifact("ptq")).model
        whole = open_final(ref, project.workspace)
        weights = sum(layer.weight.numel() for layer in block_layers(whole).values())
        monkeypatch.setattr("bitfold.models.lazy.free_bytes", lambda *_: 6 * weights)
        packed = open_final(ref, project.workspace)
    assert [layer.source.packed.is_cuda for layer in lazy_layers(packed).values()] == [True] * 14
    assert sample_logits(packed).equal(sample_logits(whole))


def test_more_processes_than_gpus_are_refused(project):
    count = torch.cuda.device_count() + 1
    with pytest.raises(BitfoldError, match="need a GPU each"):
        project.run({"train": {"processes": count, "batch_size": count}}, "train")


def test_float16_scales_the_loss_with_the_optimizer_on_the_cpu(project):
    train = {"method": "lora", "steps": 16, "precision": "float16", "rule": "nso"}
    on_gpu = project.run({"train": train}, "train").metrics("train")
    offloaded = project.run({"train": train | {"offload_optimizer": True}}, "train").metrics(
        "train"
    )
    assert offloaded["loss"] == pytest.approx(on_gpu["loss"], rel=1e-3)
    assert offloaded["loss"] < offloaded["initial_loss"]


def problem(members=()):
    torch.manual_seed(0)
    inputs = torch.randn(*members, 2000, 64) @ torch.randn(*members, 64, 512)
    return torch.randn(64, 512), inputs.mT @ inputs / 2000 + 8 * torch.eye(512)


def rounded(weight, hessian, scheme, device):
    rounder = Rounder(hessian.to(device), 0.01, Search(), guided=True)
    ((grid, positions),) = rounder.solve([weight.to(device)], scheme)
    return grid.decode(round_to_codes(positions, scheme)).cpu()


@pytest.mark.parametrize("scheme", SCHEMES, ids=lambda scheme: scheme.label)
def test_each_type_is_solved_as_well_as_on_the_cpu(scheme):
    weight, hessian = problem()
    errors = [rounded(weight, hessian, scheme, device) - weight for device in ("cuda", "cpu")]
    on_gpu, on_cpu = (float((error @ hessian * error).sum()) for error in errors)
    assert on_gpu == pytest.approx(on_cpu, rel=0.05)


@pytest.mark.parametrize("members", [(), (4,)], ids=["alone", "experts"])
@pytest.mark.parametrize("scheme", SCHEMES, ids=lambda scheme: scheme.label)
def test_a_replayed_step_gives_what_the_step_does(scheme, members, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(replay(g)))
    by_graphs = rounded(*problem(members), scheme, "cuda")
    assert replays
    monkeypatch.setattr("bitfold.core.replay._Replay", lambda step, _: step)
    assert by_graphs.equal(rounded(*problem(members), scheme, "cuda"))


def test_gpu_gb_limits_the_memory_that_counts_as_free():
    device = torch.device("cuda")
    with using("cuda", gpu_gb=2):
        before, taken = free_bytes(device), torch.empty(1 << 28, dtype=torch.uint8, device=device)
        assert before < 2e9
        assert free_bytes(device) == before - taken.nbytes
