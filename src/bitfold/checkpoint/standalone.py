"""A finished model that needs nothing from its source."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, GenerationConfig
from transformers.initialization import no_init_weights

from bitfold.checkpoint.changes import Changes
from bitfold.checkpoint.manifest import read_manifest
from bitfold.checkpoint.settings import write_settings
from bitfold.config.jobs import ModelRef
from bitfold.config.layout import StoredDtype
from bitfold.errors import BitfoldError, some
from bitfold.models.experts import split_experts, split_tensors
from bitfold.models.graph import Model, block_layers, distinct_tensors, is_tied
from bitfold.models.hub import read_tokenizer, tokenizer_folder
from bitfold.models.lazy import can_be_lazy, make_lazy
from bitfold.models.load import auto_class
from bitfold.tensorfile import AnyTensor


@dataclass(frozen=True)
class Standalone:
    ref: ModelRef
    model: Model  # on the CPU, with the changes applied
    changes: Changes
    tokenizer: Any
    source: Path | None = None  # the folder that the model came from

    @property
    def tokenizer_source(self) -> Path | None:
        return tokenizer_folder(self.ref) if self.source and self.ref.base else self.source

    def float_tensors(self) -> dict[str, AnyTensor]:
        """Return every tensor but the quantized weights."""
        quantized = {f"{name}.weight" for name in self.changes.layers}
        return distinct_tensors(self.model).without(quantized).unread()

    def save(self, folder: Path) -> None:
        everything = replace(
            self.changes, floats=self.float_tensors(), untied=not is_tied(self.model)
        )
        everything.write(folder, self.ref.public())
        self.save_settings(folder)

    def save_settings(self, folder: Path, dtype: StoredDtype = "float32") -> None:
        """Write every file but the weights."""
        sources, trust = (self.source, self.tokenizer_source), self.ref.trust_remote_code
        write_settings(folder, self.model, self.tokenizer, *sources, trust, dtype)

    @classmethod
    def load(cls, folder: Path, trust_remote_code: bool = False) -> "Standalone":
        ref = read_manifest(folder).model.model_copy(
            update={"trust_remote_code": trust_remote_code, "base": None}
        )
        if not (folder / "config.json").is_file():
            raise BitfoldError(
                f"{folder} holds only changes to {ref.name}. For a folder that stands alone, "
                "add bitfold to export.formats."
            )
        changes = Changes.read(folder)
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        model = assemble(config, changes, trust_remote_code)
        model.generation_config = GenerationConfig.from_pretrained(folder)
        tokenizer = read_tokenizer(folder, trust_remote_code)
        return cls(ref, model, changes, tokenizer, folder)


def assemble(config: Any, changes: Changes, trust_remote_code: bool) -> Model:
    """Build a model from changes that cover all its tensors. Quantized layers stay packed."""
    with no_init_weights():
        model = auto_class(config).from_config(
            config, dtype=torch.float32, trust_remote_code=trust_remote_code
        )
    split_experts(model).tie_weights()
    for name, layer in block_layers(model).items():
        source = changes.layers.get(name) or changes.floats.get(f"{name}.weight")
        if source is not None and can_be_lazy(layer):
            make_lazy(layer, source)
    changes.apply(model.requires_grad_(False).eval())
    given = {*split_tensors(model, changes.floats), *(f"{name}.weight" for name in changes.layers)}
    if absent := sorted(distinct_tensors(model).keys() - given):
        raise BitfoldError(f"the checkpoint has no weights for {some(absent)}")
    return model
