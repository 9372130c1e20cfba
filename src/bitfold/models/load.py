"""Loading the source model: whole, or without reading the matrices of its blocks."""

from collections import Counter
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import logging

from bitfold.config.jobs import ModelRef
from bitfold.config.layout import StoredDtype
from bitfold.errors import BitfoldError, some
from bitfold.files import read_json
from bitfold.models.experts import fused_parameters, split_experts
from bitfold.models.graph import Model, block_layers, is_tied, name_of
from bitfold.models.hub import model_folder
from bitfold.models.lazy import OnDisk, can_be_lazy, lazy_layers, make_lazy
from bitfold.models.stored import locate, stored_tensors


def auto_class(config: Any) -> Any:
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    # As a causal model, some of these would load without their vision tower.
    takes_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if takes_images and getattr(config, "vision_config", None):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def check_is_float(config: Any) -> None:
    if getattr(config, "quantization_config", None):
        raise BitfoldError("model.name: the model is already quantized. Start from float weights.")


def _has_untied_head(model: Model) -> bool:
    return hasattr(model.get_output_embeddings(), "weight") and not is_tied(model)


def _from_pretrained(kind: Any, folder: Path, *arguments: Any, **options: Any) -> Model:
    """Call the stock `from_pretrained`, and raise if it had to invent any weights."""
    logging.disable_progress_bar()
    # On a GPU it would fetch kernels from the hub: remote code, and an error offline.
    model, report = kind.from_pretrained(
        *arguments, output_loading_info=True, use_kernels=False, **options
    )
    if missing := {k: t for k, t in model.state_dict().items() if k in report["missing_keys"]}:
        as_stored = sorted(revert_weight_conversion(model, missing))
        raise BitfoldError(f"{folder} has no weights for {some(as_stored)}")
    says_tied = getattr(model.config, "tie_word_embeddings", False)
    if says_tied and not model.config.is_encoder_decoder and _has_untied_head(model):
        # Its files have a head of their own. A runtime that trusted the config would skip it.
        model.config.tie_word_embeddings = False
    return model.requires_grad_(False).eval()


def load_folder(folder: Path, trust_remote_code: bool, dtype: Any = torch.float32) -> Model:
    trust = {"trust_remote_code": trust_remote_code}
    kind = auto_class(transformers.AutoConfig.from_pretrained(folder, **trust))
    return _from_pretrained(kind, folder, folder, dtype=dtype, **trust)


def load_model(ref: ModelRef) -> Model:
    """Load the untouched model in float32, frozen, on the CPU."""
    return load_folder(model_folder(ref), ref.trust_remote_code)


def source_dtype(ref: ModelRef) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, ref.dtype)
    return dtype


def cast_if_exact(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return the tensor in `dtype` if that changes no value, or else as it is."""
    if not tensor.is_floating_point():
        return tensor
    cast = tensor.to(dtype)
    return cast if cast.to(tensor.dtype).equal(tensor) else tensor


def stored_dtype(ref: ModelRef) -> StoredDtype:
    """Return the dtype that most of the weights have in the model's files."""
    folder = model_folder(ref)
    counts: Counter[str] = Counter()
    for tensor in map(OnDisk.read, stored_tensors(folder).values()):
        counts[str(tensor.dtype).removeprefix("torch.")] += tensor.numel()
    config = read_json(folder / "config.json")
    stated = config.get("dtype", config.get("torch_dtype"))
    dtype = max(counts, key=counts.__getitem__, default=stated)
    return dtype if dtype in ("float16", "bfloat16") else "float32"  # type: ignore[return-value]


def model_outline(folder: Path, trust_remote_code: bool) -> Model:
    """Build the modules that a folder's config describes, with no weights."""
    trust = {"trust_remote_code": trust_remote_code}
    config = transformers.AutoConfig.from_pretrained(folder, **trust)
    check_is_float(config)
    with torch.device("meta"):
        return auto_class(config).from_config(config, dtype=torch.float32, **trust)


def open_model(ref: ModelRef, opened: dict[str, Model] | None = None) -> Model:
    """Load a model with split experts, and with lazy layers for the matrices in its files.

    `opened` is a cache: the first call loads the model and later ones copy it, which reads no file.
    """
    if opened is None:
        return _open(ref)
    if ref.fingerprint not in opened:
        model = _open(ref)
        if not lazy_layers(model):
            return model  # A copy would double all its weights.
        opened[ref.fingerprint] = model
    return deepcopy(opened[ref.fingerprint])


def _open(ref: ModelRef) -> Model:
    folder = model_folder(ref)
    outline = model_outline(folder, ref.trust_remote_code)
    config = outline.config
    if not (stored := stored_tensors(folder)):
        return split_experts(load_model(ref))
    located, conversions = locate(outline, stored)

    layers = block_layers(outline)
    if not (config.is_encoder_decoder or getattr(config, "tie_word_embeddings", True)):
        layers[name_of(outline, outline.get_input_embeddings())] = outline.get_input_embeddings()
    pieces = {f"{n}.weight": [f"{n}.weight"] for n, layer in layers.items() if can_be_lazy(layer)}
    fused = fused_parameters(outline)
    pieces |= {name: whole.keys() for name, whole in fused.items() if len(whole.shape) == 3}
    pieces = {name: keys for name, keys in pieces.items() if all(key in located for key in keys)}
    sources = {key: located[key] for keys in pieces.values() for key in keys}
    # Stand-ins of the right shape, which take no memory.
    state = {name: torch.zeros(1).expand(outline.get_parameter(name).shape) for name in pieces}
    unread = {source.key for source in sources.values()}
    state |= {key: source.read() for key, source in stored.items() if key not in unread}
    model = _from_pretrained(
        type(outline), folder, None, config=config, state_dict=state, dtype=torch.float32
    )
    model._weight_conversions = conversions
    split_experts(model)
    for key, source in sources.items():
        make_lazy(model.get_submodule(key.removesuffix(".weight")), source)
    generation = transformers.GenerationConfig
    if (folder / "generation_config.json").is_file():
        model.generation_config = generation.from_pretrained(folder)
    else:  # Older models keep these settings in config.json.
        model.generation_config = generation.from_model_config(read_json(folder / "config.json"))
    return model
