"""What `train.precision: auto` means on this machine, for this model."""

from collections.abc import Callable

from bitfold.config.jobs import TrainJob
from bitfold.data.batches import collate
from bitfold.data.store import TokenRow
from bitfold.devices import best_device, has_bfloat16, traits
from bitfold.errors import BitfoldError
from bitfold.models.graph import Model
from bitfold.models.precision import bears_bfloat16


def choose_precision(job: TrainJob, open_source: Callable[[], Model], row: TokenRow) -> str:
    precision = job.train.precision
    on_gpu = traits(best_device()).is_gpu
    if precision == "float16" and best_device().type != "cuda":
        raise BitfoldError("train.precision: float16 needs a CUDA GPU; use auto or bfloat16")
    if precision != "auto":
        return precision
    # Several processes must agree whatever their CPUs, so they use bfloat16 only on GPUs.
    alone = job.processes == 1
    if not ((on_gpu or alone) and has_bfloat16(best_device())):
        return "float32"
    if not alone:
        return "bfloat16"
    model = open_source().to(best_device())
    use_bfloat16 = bears_bfloat16(model, collate([row], model.config).inputs, "trains")
    return "bfloat16" if use_bfloat16 else "float32"
