"""Loading the source model and its tokenizer."""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import logging

from bitfold.config.jobs import ModelRef
from bitfold.errors import BitfoldError, some
from bitfold.models.hub import model_folder
from bitfold.models.structure import Model


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def auto_class(config: Any) -> Any:
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForCausalLM


def load_folder(folder: Path, trust_remote_code: bool, dtype: Any = torch.float32) -> Model:
    """Stock `from_pretrained`, except that weights it would invent are an error."""
    logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    model, report = auto_class(config).from_pretrained(
        folder,
        dtype=dtype,
        trust_remote_code=trust_remote_code,
        output_loading_info=True,
        # On a GPU it would fetch kernels from the hub: remote code, and an error offline.
        use_kernels=False,
    )
    if report["missing_keys"]:
        raise BitfoldError(f"{folder} has no weights for {some(sorted(report['missing_keys']))}")
    return model.requires_grad_(False).eval()


def load_model(ref: ModelRef) -> Model:
    """The untouched model in float32, frozen, on the CPU."""
    return load_folder(model_folder(ref), ref.trust_remote_code)


def load_tokenizer(ref: ModelRef) -> Any:
    return transformers.AutoTokenizer.from_pretrained(
        model_folder(ref), trust_remote_code=ref.trust_remote_code
    )


def source_dtype(ref: ModelRef) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, ref.dtype)
    return dtype


def narrow_if_exact(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The tensor in `dtype` if that changes no value, or else as it is."""
    if not tensor.is_floating_point():
        return tensor
    narrow = tensor.to(dtype)
    return narrow if narrow.to(tensor.dtype).equal(tensor) else tensor
