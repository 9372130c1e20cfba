"""The format `peft`: LoRA's adapter, as it was before any PTQ."""

from pathlib import Path

from bitfold.checkpoint.manifest import read_manifest
from bitfold.config.layout import Layout
from bitfold.export.exporter import Contents, Exporter, ExportInput, Written
from bitfold.files import read_json, write_json


class Adapter(Exporter):
    library = "peft"
    advice = "With peft. An adapter from qlora belongs on the base in NF4 with double quantization."
    example = "from peft import PeftModel\n\nmodel = PeftModel.from_pretrained(base_model, FOLDER)"
    is_adapter = True

    def obstacle(self, contents: Contents) -> str | None:
        train = contents.params.train
        if train.method not in ("lora", "qlora"):
            return f"it needs train.method lora or qlora, not {train.method}"
        if contents.layout.has_adapter:
            return "the model is an adapter itself, so the new one would have no base to load"
        if train.parts:
            return "an adapter cannot hold what train.also trains. Set train.also: null"
        return None

    def write(self, given: ExportInput, folder: Path) -> Written:
        from safetensors.torch import save_file

        from bitfold.checkpoint.tensors import by_layer, read_tensors
        from bitfold.methods.lora import lora_config
        from bitfold.models.adapters import ADAPTER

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

    def verify(self, given: ExportInput, folder: Path) -> float:
        """Merge with stock peft, into the base that training saw, and compare with `fuse`."""
        from bitfold.checkpoint.changes import Changes
        from bitfold.export.checked import weight_error
        from bitfold.methods.qlora import nf4_rounded
        from bitfold.models import adapters
        from bitfold.models.graph import Weights
        from bitfold.models.load import open_adapted, open_model

        assert given.trained and given.fused
        train, ref = read_manifest(given.trained).train, given.final.ref
        base = nf4_rounded if train and train.method == "qlora" else None
        merged = open_adapted(ref, [adapters.Adapter(folder, base)])
        return weight_error(
            Weights(merged), Weights(Changes.read(given.fused).apply(open_model(ref)))
        )

    def extra_memory(self, layout: Layout) -> int:
        return 8 * layout.head.size

    def disk_bytes(self, layout: Layout, packed: float, trained: float) -> float:
        return trained
