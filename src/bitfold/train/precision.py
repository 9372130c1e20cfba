"""What `train.precision: auto` means on this machine, for this model."""

from collections.abc import Callable

import torch

from bitfold.config.jobs import TrainJob
from bitfold.console import notice
from bitfold.data.batches import collate
from bitfold.data.store import TokenRow
from bitfold.errors import BitfoldError
from bitfold.models.graph import Model, device_of
from bitfold.models.head import Head, hidden_states
from bitfold.models.load import best_device

# What bfloat16 may add on its own. Rounding to 4 bits adds about ten times as much.
LARGEST_KL = 0.005
TRIED_TOKENS = 64


def cpu_has_bfloat16() -> bool:
    """Without these instructions its products are far slower than float32's."""
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def choose_precision(job: TrainJob, open_source: Callable[[], Model], row: TokenRow) -> str:
    precision, on_gpu = job.train.precision, best_device().type == "cuda"
    if precision == "float16" and not on_gpu:
        raise BitfoldError("train.precision: float16 needs a CUDA GPU; use auto or bfloat16")
    if precision != "auto":
        return precision
    # Several machines must agree, whatever their CPUs, so only GPUs go by their features there.
    alone = job.processes == 1
    if not (torch.cuda.is_bf16_supported(False) if on_gpu else alone and cpu_has_bfloat16()):
        return "float32"
    if alone and not (kl := bfloat16_kl(open_source().to(best_device()), row)) <= LARGEST_KL:
        notice(f"bfloat16 alone gives this model a KL of {kl:.3f}, so it trains in float32")
        return "float32"
    return "bfloat16"


@torch.no_grad()
def bfloat16_kl(model: Model, row: TokenRow) -> float:
    """From the model in float32, on the start of a row."""
    ids, labels = row
    batch = collate([(ids[:TRIED_TOKENS], labels and labels[:TRIED_TOKENS])], model.config)
    inputs, found = batch.to(device_of(model)).inputs, []
    for narrow in (False, True):
        with torch.autocast(device_of(model).type, torch.bfloat16, enabled=narrow):
            found.append(Head.of(model)(hidden_states(model, inputs)).log_softmax(-1))
    return float((found[0].exp() * (found[0] - found[1])).sum(-1).mean())
