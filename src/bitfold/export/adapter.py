"""The peft format: LoRA's adapter, as it was before any PTQ."""

import warnings
from pathlib import Path

from safetensors.torch import save_file

from bitfold.checkpoint.changes import Changes
from bitfold.checkpoint.manifest import read_manifest
from bitfold.checkpoint.tensors import by_layer, read_tensors
from bitfold.export.base import ExportInput, Written, weight_error
from bitfold.files import read_json, write_json
from bitfold.methods.lora import ADAPTER, lora_config
from bitfold.methods.qlora import nf4_rounded
from bitfold.models.experts import split_tensors
from bitfold.models.graph import Weights, matrix_of
from bitfold.models.load import load_model, open_model


def write_adapter(given: ExportInput, folder: Path) -> Written:
    assert given.trained, "only the pipeline offers this format"
    manifest, ref = read_manifest(given.trained), given.final.ref
    assert manifest.train, "resolve allows this format only after training"
    config = lora_config(manifest.train, manifest.targets)
    config.base_model_name_or_path, config.revision = ref.public().name, ref.revision
    config.task_type = "SEQ_2_SEQ_LM" if given.layout.seq2seq else "CAUSAL_LM"
    config.fan_in_fan_out = given.layout.layers[manifest.targets[0]].transposed
    config.inference_mode = True
    config.save_pretrained(folder)
    # peft keeps the targets in a set, whose order changes from run to run.
    path = folder / "adapter_config.json"
    write_json(path, read_json(path) | {"target_modules": manifest.targets})
    tensors = {
        f"base_model.model.{key.replace(f'.{ADAPTER}.', '.')}": tensor
        for key, tensor in by_layer(read_tensors(given.trained, manifest))[""].items()
    }
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    return Written()


def verify_adapter(given: ExportInput, folder: Path) -> float:
    """Stock peft's merge, into the base that training saw, must give the fused weights."""
    from peft import PeftModel

    assert given.trained and given.fused
    manifest, base = read_manifest(given.trained), load_model(given.final.ref)
    if manifest.train and manifest.train.method == "qlora":
        for layer in map(base.get_submodule, manifest.targets):
            matrix_of(layer).copy_(nf4_rounded(layer))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        merged = PeftModel.from_pretrained(base, folder, torch_device="cpu").merge_and_unload()
    fused = Changes.read(given.fused).apply(open_model(given.final.ref))
    return weight_error(split_tensors(merged, merged.state_dict()), Weights(fused))
