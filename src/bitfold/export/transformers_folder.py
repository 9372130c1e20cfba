"""Folders that stock transformers loads: `dense`, and the common part of `compressed-tensors`."""

import contextlib
import io
from pathlib import Path
from typing import Any

from torch import Tensor

from bitfold.errors import BitfoldError, first_line
from bitfold.export.checking import Widening, weight_error
from bitfold.files import read_json, write_json
from bitfold.models.loading import load_folder
from bitfold.models.structure import Model, distinct_tensors, logit_error, sample_logits
from bitfold.models.whole import Finished


def stock_tensors(model: Model) -> dict[str, Tensor]:
    return {key: t for key, t in distinct_tensors(model).items() if "_quantizer." not in key}


def write_folder(
    finished: Finished, folder: Path, tensors: dict[str, Tensor], quantization: Any = None
) -> None:
    state = {key: tensor.cpu().contiguous() for key, tensor in tensors.items()}
    finished.model.save_pretrained(folder, state_dict=state)
    finished.tokenizer.save_pretrained(folder)
    if quantization:
        config = read_json(folder / "config.json")
        write_json(folder / "config.json", config | {"quantization_config": quantization})


def write_dense(finished: Finished, folder: Path) -> Widening:
    write_folder(finished, folder, stock_tensors(finished.model))
    return Widening()


def verify_folder(finished: Finished, folder: Path) -> float:
    """Load it as a user would, with no arguments that only we would know to give."""
    # compressed-tensors draws progress bars that cannot be turned off.
    with contextlib.redirect_stderr(io.StringIO()):
        try:
            loaded = load_folder(folder, finished.ref.trust_remote_code, dtype="auto")
            logits = sample_logits(loaded)  # The first forward pass unpacks the weights.
        except (AttributeError, KeyError, RuntimeError, ValueError) as error:
            raise BitfoldError(
                f"stock transformers cannot load the export ({first_line(error)}). The trained "
                "model is safe: choose another of export.formats, and only export runs again."
            ) from error
    expected = {k: t for k, t in finished.model.state_dict().items() if "_quantizer." not in k}
    difference = weight_error(loaded.state_dict(), expected)
    # On one device even rounded activations must agree.
    logit_error(logits, sample_logits(finished.model), "the export", rounds_activations=False)
    return difference
