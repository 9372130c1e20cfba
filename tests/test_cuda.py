"""What only a GPU can show. Where there is one, the other tests use it too."""

import pytest
import torch

from bitfold.models.checkpoint import Changes

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU"),
    pytest.mark.usefixtures("keep_last_state"),
]


@pytest.mark.parametrize("precision", ["auto", "float16"])
@pytest.mark.parametrize(
    "method", ["lr_qat", "qat", "scales", "sparse_qat", "full", "lora", "sparse"]
)
def test_mixed_precision_training_fuses_exactly_on_the_cpu(project, method, precision):
    def digests(steps):
        project.run(
            {"train": {"method": method, "precision": precision, "lr": 0.02, "steps": steps}},
            "export",
        )
        return [weight.digest() for weight in Changes.read(project.artifact("ptq")).layers.values()]

    assert digests(0) != digests(16)
    assert project.timing("train")["peak_gpu_memory_bytes"] > 0
    assert project.metrics("fuse")["max_logit_error"] < 1e-4
    assert project.metrics("export")["compressed_tensors"]["max_weight_error"] == 0


def test_float16_scales_the_loss_with_the_optimizer_on_the_cpu(project):
    train = {"method": "lora", "steps": 16, "precision": "float16", "rule": "nso"}
    on_gpu = project.run({"train": train}, "train").metrics("train")
    offloaded = project.run({"train": train | {"offload_optimizer": True}}, "train").metrics(
        "train"
    )
    assert offloaded["loss"] == pytest.approx(on_gpu["loss"], rel=1e-3)
    assert offloaded["loss"] < offloaded["initial_loss"]
