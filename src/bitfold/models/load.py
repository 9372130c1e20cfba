"""Loading the source model: whole, or without reading the matrices of its blocks."""

from collections import Counter
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from transformers.utils import logging

from bitfold.config.jobs import ModelRef
from bitfold.config.layout import StoredDtype
from bitfold.errors import BitfoldError, some
from bitfold.files import read_json
from bitfold.models.graph import Model, block_layers, name_of
from bitfold.models.hub import model_folder
from bitfold.models.lazy import LAZY_TYPES, OnDisk, lazy_layers, make_lazy


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def auto_class(config: Any) -> Any:
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForCausalLM


def check_is_float(config: Any) -> None:
    if getattr(config, "quantization_config", None):
        raise BitfoldError("model.name: the model is already quantized. Start from float weights.")


def _from_pretrained(kind: Any, folder: Path, *arguments: Any, **options: Any) -> Model:
    """Stock `from_pretrained`, except that weights it would invent are an error."""
    logging.disable_progress_bar()
    # On a GPU it would fetch kernels from the hub: remote code, and an error offline.
    model, report = kind.from_pretrained(
        *arguments, output_loading_info=True, use_kernels=False, **options
    )
    if report["missing_keys"]:
        raise BitfoldError(f"{folder} has no weights for {some(sorted(report['missing_keys']))}")
    return model.requires_grad_(False).eval()


def load_folder(folder: Path, trust_remote_code: bool, dtype: Any = torch.float32) -> Model:
    trust = {"trust_remote_code": trust_remote_code}
    kind = auto_class(transformers.AutoConfig.from_pretrained(folder, **trust))
    return _from_pretrained(kind, folder, folder, dtype=dtype, **trust)


def load_model(ref: ModelRef) -> Model:
    """The untouched model in float32, frozen, on the CPU."""
    return load_folder(model_folder(ref), ref.trust_remote_code)


def source_dtype(ref: ModelRef) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, ref.dtype)
    return dtype


def narrow_if_exact(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The tensor in `dtype` if that changes no value, or else as it is."""
    if not tensor.is_floating_point():
        return tensor
    narrow = tensor.to(dtype)
    return narrow if narrow.to(tensor.dtype).equal(tensor) else tensor


def _stored_tensors(folder: Path) -> dict[str, OnDisk]:
    index, files = folder / "model.safetensors.index.json", [folder / "model.safetensors"]
    if not files[0].is_file():
        names = read_json(index)["weight_map"].values() if index.is_file() else ()
        files = [folder / name for name in sorted(set(names))]
    stored: dict[str, OnDisk] = {}
    for file in files:
        with safe_open(file, "pt") as tensors:
            stored |= {key: OnDisk(file.absolute(), key) for key in tensors.keys()}  # noqa: SIM118
    return stored


def stored_dtype(ref: ModelRef) -> StoredDtype:
    """That of most of the weights."""
    folder, counts = model_folder(ref), Counter[str]()
    for tensor in map(OnDisk.read, _stored_tensors(folder).values()):
        counts[str(tensor.dtype).removeprefix("torch.")] += tensor.numel()
    config = read_json(folder / "config.json")
    found = max(
        counts, key=counts.__getitem__, default=config.get("dtype", config.get("torch_dtype"))
    )
    return found if found in ("float16", "bfloat16") else "float32"  # type: ignore[return-value]


def open_model(ref: ModelRef, opened: dict[str, Model] | None = None) -> Model:
    """As `load_model`, with lazy layers wherever the files hold a matrix as it is used.

    With `opened`, the first call loads the model and later ones copy it, which reads no file.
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
    folder, trust = model_folder(ref), {"trust_remote_code": ref.trust_remote_code}
    config = transformers.AutoConfig.from_pretrained(folder, **trust)
    check_is_float(config)
    if not (stored := _stored_tensors(folder)):
        return load_model(ref)
    with torch.device("meta"):
        outline = auto_class(config).from_config(config, dtype=torch.float32, **trust)

    sources, state = {}, {}
    layers = block_layers(outline)
    if not (config.is_encoder_decoder or getattr(config, "tie_word_embeddings", True)):
        layers[name_of(outline, outline.get_input_embeddings())] = outline.get_input_embeddings()
    for name, layer in layers.items():
        keys = f"{name}.weight", f"{name}.weight".removeprefix(f"{outline.base_model_prefix}.")
        key = next((key for key in keys if key in stored), None)
        if key and type(layer) in LAZY_TYPES:
            sources[name] = stored.pop(key)
            # A stand-in of the right shape that takes no memory.
            state[key] = torch.zeros(1).expand(sources[name].read().shape)
    stand_ins = {name: state[source.key].data_ptr() for name, source in sources.items()}
    state |= {key: source.read() for key, source in stored.items()}
    model = _from_pretrained(
        type(outline), folder, None, config=config, state_dict=state, dtype=torch.float32
    )
    if any(model.get_submodule(n).weight.data_ptr() != at for n, at in stand_ins.items()):
        return load_model(ref)  # transformers converts this model's matrices as it loads them
    for name, source in sources.items():
        make_lazy(model.get_submodule(name), source)
    if (folder / "generation_config.json").is_file():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model
