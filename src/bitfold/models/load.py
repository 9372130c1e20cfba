"""Loading the source model: whole, or without reading the matrices of its blocks."""

from collections import Counter
from collections.abc import Collection
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import logging

from bitfold.config.jobs import ModelRef
from bitfold.config.layout import StoredDtype
from bitfold.errors import BitfoldError, some
from bitfold.files import read_json
from bitfold.machine import MOST_CACHED_BYTES
from bitfold.models.adapters import Adapter, Delta
from bitfold.models.experts import Fused, fused_parameters, split_experts
from bitfold.models.graph import Model, block_layers, is_tied, name_of, token_tables
from bitfold.models.hub import adapter_folder, model_folder
from bitfold.models.lazy import can_be_lazy, lazy_layers, make_lazy
from bitfold.models.stored import locate, source_tensors
from bitfold.models.weightless import stand_ins, without_products
from bitfold.tensorfile import Computed, OnDisk, Unread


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
        raise BitfoldError("the model is already quantized. Start from float weights.")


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
    config = transformers.AutoConfig.from_pretrained(folder, **trust)
    quantization = getattr(config, "quantization_config", None) or {}
    if quantization.get("quant_method") in ("fp8", "mxfp4"):
        quantization["dequantize"] = True  # Where there is a GPU, it would keep them for kernels.
    return _from_pretrained(auto_class(config), folder, folder, config=config, dtype=dtype, **trust)


class Absent(nn.Module):
    """Takes the place of a module that is not loaded, and has its attributes."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        vars(self)["_outline"] = module  # Not as a child, or its weights would be loaded.

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_outline"), name)


def load_without(folder: Path, trust_remote_code: bool, absent: Collection[str]) -> Model:
    """Have stock transformers load a folder in float32, all but the `absent` modules."""
    kind = type(model_outline(folder, trust_remote_code))

    def build(model: Model, *arguments: Any, **options: Any) -> None:
        kind.__init__(model, *arguments, **options)
        for name in absent:
            model.set_submodule(name, Absent(model.get_submodule(name)))
        present = dict(model.named_parameters(remove_duplicate=False))
        ties = model.all_tied_weights_keys.items()
        model.all_tied_weights_keys = {a: b for a, b in ties if a in present and b in present}

    # transformers goes by a class's name and module.
    part = type(kind.__name__, (kind,), {"__init__": build, "__module__": kind.__module__})
    return _from_pretrained(part, folder, folder, dtype=torch.float32)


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
    for tensor in () if ref.weightless else source_tensors(folder).values():
        if isinstance(tensor, OnDisk):  # and not decoded
            counts[str(tensor.dtype).removeprefix("torch.")] += tensor.numel()
    config = read_json(folder / "config.json")
    parts = config, config.get("text_config") or {}
    stated = next((p[key] for p in parts for key in ("dtype", "torch_dtype") if p.get(key)), None)
    dtype = max(counts, key=counts.__getitem__, default=stated)
    return dtype if dtype in ("float16", "bfloat16") else "float32"  # type: ignore[return-value]


def model_outline(folder: Path, trust_remote_code: bool) -> Model:
    """Build the modules that a folder's config describes, with no weights."""
    trust = {"trust_remote_code": trust_remote_code}
    config = transformers.AutoConfig.from_pretrained(folder, **trust)
    for part in config, config.get_text_config():  # The weights are decoded as they are read.
        vars(part).pop("quantization_config", None)
    with torch.device("meta"):
        return auto_class(config).from_config(config, dtype=torch.float32, **trust)


def open_model(ref: ModelRef, opened: dict[str, Model] | None = None) -> Model:
    """Load a model with split experts, and with lazy layers for the matrices in its files.

    `opened` is a cache: the first call loads the model and later ones copy it, which reads no file.
    """
    if ref.weightless:
        opened = {} if opened is None else opened
        if ref.fingerprint not in opened:
            opened[ref.fingerprint] = _open_weightless(ref)
        return opened[ref.fingerprint]
    if opened is None or ref.fingerprint not in opened:
        folder = adapter_folder(ref)
        model = open_adapted(ref, [Adapter(folder)] if folder else [])
        held = sum(parameter.nbytes for parameter in model.parameters())
        if opened is None or held > MOST_CACHED_BYTES or not lazy_layers(model):
            return model
        opened[ref.fingerprint] = model
    return deepcopy(opened[ref.fingerprint])


def _open_weightless(ref: ModelRef) -> Model:
    folder, dtype = model_folder(ref), getattr(torch, stored_dtype(ref))
    outline = model_outline(folder, ref.trust_remote_code)
    options = {"config": outline.config, "state_dict": stand_ins(outline, dtype), "dtype": dtype}
    model = _from_pretrained(type(outline), folder, None, **options)
    model.generation_config = _generation_config(folder)
    return without_products(split_experts(model))


def open_adapted(ref: ModelRef, adapters: list[Adapter]) -> Model:
    """Open the files that hold the model's base, and merge these adapters into it, in turn."""
    folder, sources = model_folder(ref), dict[str, Unread]()
    unread: dict[str, list[str]] = {}  # the pieces of each parameter that is only a stand-in
    if stored := source_tensors(folder):
        outline = model_outline(folder, ref.trust_remote_code)
        located, keys, conversions = locate(outline, stored)
        unread = {
            name: pieces
            for name, pieces in _matrices(outline).items()
            if all(key in located for key in pieces)
            and not any(adapter.replaced_shape(name) for adapter in adapters)
        }
        sources = {key: located[key] for pieces in unread.values() for key in pieces}
        # Stand-ins of the right shape, which take no memory.
        state = {name: torch.zeros(1).expand(outline.get_parameter(name).shape) for name in unread}
        left = {key for name in unread for key in keys[name]}
        state |= {key: source.read() for key, source in stored.items() if key not in left}
        options = {"config": outline.config, "state_dict": state, "dtype": torch.float32}
        model = _from_pretrained(type(outline), folder, None, **options)
        del options, state
        model._weight_conversions = conversions
        model.generation_config = _generation_config(folder)
    else:
        model = load_folder(folder, ref.trust_remote_code)
    for adapter in adapters:
        merges, deltas = adapter.merge_into(model, unread)
        for key, merge in merges.items():
            sources[key] = Computed(sources[key].shape, torch.float32, merge, (sources[key],))
        for name, fused in fused_parameters(model).items():
            for key in unread[name] if name in deltas else ():
                add = partial(_with_delta, fused, key, deltas[name])
                sources[key] = Computed(sources[key].shape, torch.float32, add, (sources[key],))
    split_experts(model)
    for key, source in sources.items():
        make_lazy(model.get_submodule(key.removesuffix(".weight")), source)
    return model


def _with_delta(fused: Fused, key: str, delta: Delta, weight: Tensor) -> Tensor:
    return weight.float() + fused.piece(key, delta())


def _matrices(outline: Model) -> dict[str, list[str]]:
    """Return the parameters that can stay on disk, each with its pieces in the split model."""
    layers, config = block_layers(outline) | token_tables(outline), outline.config
    if not (config.is_encoder_decoder or getattr(config, "tie_word_embeddings", True)):
        embeddings = outline.get_input_embeddings()
        layers[name_of(outline, embeddings)] = embeddings
    pieces = {f"{n}.weight": [f"{n}.weight"] for n, layer in layers.items() if can_be_lazy(layer)}
    fused = fused_parameters(outline).items()
    return pieces | {name: whole.keys() for name, whole in fused if len(whole.shape) == 3}


def _generation_config(folder: Path) -> Any:
    if (folder / "generation_config.json").is_file():
        return transformers.GenerationConfig.from_pretrained(folder)
    # Older models keep these settings in config.json.
    return transformers.GenerationConfig.from_model_config(read_json(folder / "config.json"))
