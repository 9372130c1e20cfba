"""Opening the source model without reading the matrices of its blocks."""

from pathlib import Path

import torch
from safetensors import safe_open
from transformers import AutoConfig, GenerationConfig
from transformers.utils import logging

from bitfold.config.jobs import ModelRef
from bitfold.files import read_json
from bitfold.models.deferred import DEFERRED_TYPES, OnDisk, defer
from bitfold.models.hub import model_folder
from bitfold.models.loading import auto_class, load_model
from bitfold.models.structure import Model, block_layers, name_of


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


def open_model(ref: ModelRef) -> Model:
    """As `load_model`, with deferred layers wherever the files hold a matrix as it is used."""
    folder = model_folder(ref)
    stored = _stored_tensors(folder)
    if not stored:
        return load_model(ref)
    logging.disable_progress_bar()
    trust = {"trust_remote_code": ref.trust_remote_code}
    config = AutoConfig.from_pretrained(folder, **trust)
    with torch.device("meta"):
        outline = auto_class(config).from_config(config, dtype=torch.float32, **trust)

    sources, state = {}, {}
    layers = block_layers(outline)
    if not (config.is_encoder_decoder or getattr(config, "tie_word_embeddings", True)):
        layers[name_of(outline, outline.get_input_embeddings())] = outline.get_input_embeddings()
    for name, layer in layers.items():
        keys = f"{name}.weight", f"{name}.weight".removeprefix(f"{outline.base_model_prefix}.")
        key = next((key for key in keys if key in stored), None)
        if key and type(layer) in DEFERRED_TYPES:
            sources[name] = stored.pop(key)
            # A stand-in of the right shape that takes no memory.
            state[key] = torch.zeros(1).expand(sources[name].read().shape)
    stand_ins = {name: state[source.key].data_ptr() for name, source in sources.items()}
    state |= {key: source.read() for key, source in stored.items()}
    model = type(outline).from_pretrained(
        None, config=config, state_dict=state, dtype=torch.float32, use_kernels=False
    )
    if any(model.get_submodule(n).weight.data_ptr() != at for n, at in stand_ins.items()):
        return load_model(ref)  # transformers converts this model's matrices as it loads them
    for name, source in sources.items():
        defer(model.get_submodule(name), source)
    if (folder / "generation_config.json").is_file():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    return model.requires_grad_(False).eval()
