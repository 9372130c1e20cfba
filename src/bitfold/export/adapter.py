"""The peft format: LoRA's adapter, as it was before any PTQ."""

import warnings
from pathlib import Path

from safetensors.torch import save_file

from bitfold.export.checking import Widening, weight_error
from bitfold.files import ARTIFACTS, read_json, write_json
from bitfold.methods.lora import ADAPTER, lora_config, nf4_rounded
from bitfold.models.checkpoint import by_layer, open_changed, read_tensors
from bitfold.models.loading import load_model
from bitfold.models.manifest import read_manifest
from bitfold.models.structure import Weights, is_transposed, matrix_of
from bitfold.models.whole import Finished

TRAINED = ARTIFACTS / "train"


def write_adapter(finished: Finished, folder: Path) -> Widening:
    manifest = read_manifest(TRAINED)
    assert manifest.train, "resolve allows this format only after training"
    config = lora_config(manifest.train, manifest.targets)
    config.base_model_name_or_path, config.revision = finished.ref.name, finished.ref.revision
    config.task_type = "SEQ_2_SEQ_LM" if finished.model.config.is_encoder_decoder else "CAUSAL_LM"
    config.fan_in_fan_out = is_transposed(finished.model.get_submodule(manifest.targets[0]))
    config.inference_mode = True
    config.save_pretrained(folder)
    # peft keeps the targets in a set, whose order changes from run to run.
    path = folder / "adapter_config.json"
    write_json(path, read_json(path) | {"target_modules": manifest.targets})
    tensors = {
        f"base_model.model.{key.replace(f'.{ADAPTER}.', '.')}": tensor
        for key, tensor in by_layer(read_tensors(TRAINED, manifest))[""].items()
    }
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    return Widening()


def verify_adapter(finished: Finished, folder: Path) -> float:
    """Stock peft's merge, into the base that training saw, must give the fused weights."""
    from peft import PeftModel

    manifest, base = read_manifest(TRAINED), load_model(finished.ref)
    if manifest.train and manifest.train.method == "qlora":
        for layer in map(base.get_submodule, manifest.targets):
            matrix_of(layer).copy_(nf4_rounded(layer))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        merged = PeftModel.from_pretrained(base, folder, torch_device="cpu").merge_and_unload()
    fused = open_changed(finished.ref, ARTIFACTS / "fuse")
    return weight_error(merged.state_dict(), Weights(fused))
