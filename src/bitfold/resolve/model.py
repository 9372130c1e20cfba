"""Pinning the model, and learning its layout."""

from pathlib import Path

from bitfold.config.jobs import ModelRef
from bitfold.config.params import ModelParams
from bitfold.errors import BitfoldError
from bitfold.files import hash_large_file, hash_values
from bitfold.models.hub import download, weight_files
from bitfold.models.layout import Layout
from bitfold.resolve.probing import probe
from bitfold.resolve.sources import check_outside_artifacts, missing

NOT_LOADED = (".md", ".gguf", ".onnx", ".h5", ".msgpack", ".pt", ".pth")


def resolve_model(params: ModelParams) -> tuple[ModelRef, Layout]:
    name, revision = params.name, None
    folder = Path(name).expanduser()
    if folder.is_dir():
        if params.revision:
            raise BitfoldError(f"model.revision is for hub models, and {name} is a folder")
        check_outside_artifacts(folder, "model.name")
        name = str(folder)
        files = [
            f for f in sorted(folder.glob("[!.]*")) if f.is_file() and f.suffix not in NOT_LOADED
        ]
        fingerprint = hash_values({file.name: hash_large_file(file) for file in files})
    elif name.startswith((".", "/", "~")) or folder.exists():
        raise missing("model.name", name, "a folder")
    else:
        folder = download(name, params.revision, params.trust_remote_code)
        fingerprint = revision = folder.name
    if not (folder / "config.json").is_file() or not weight_files(folder):
        raise BitfoldError(f"model.name: {name} needs a config.json and safetensors weights")

    trusted = params.trust_remote_code
    found = probe("inspect_model", name, folder, trusted, key=f"{fingerprint} {trusted}")
    layout = Layout.model_validate(found)
    if params.add_bos and not layout.has_bos:
        raise BitfoldError(f"model.add_bos is true, but the tokenizer of {name} has no BOS token")
    ref = ModelRef(
        name=name,
        revision=revision,
        fingerprint=fingerprint,
        dtype=layout.dtype,
        weights=layout.weights,
        add_bos=layout.adds_bos if params.add_bos is None else params.add_bos,
        trust_remote_code=trusted,
    )
    return ref, layout
