"""Anyone's file of a model, opened to be scored against the original."""

import contextlib
import io
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoTokenizer

from bitfold.checkpoint.manifest import MANIFEST
from bitfold.checkpoint.standalone import Standalone
from bitfold.config.jobs import ModelRef
from bitfold.errors import BitfoldError, first_line, some
from bitfold.export.checksums import model_files
from bitfold.export.gguf.folder import matched_template
from bitfold.export.gguf.from_table import from_table
from bitfold.export.gguf.read import GgufFile
from bitfold.export.gguf.restore import as_in_file, restored, squeezed, used_shapes
from bitfold.export.mlx.folder import MlxFolder
from bitfold.export.sources import Sources
from bitfold.files import parts_of, read_json
from bitfold.models.adapters import Adapter
from bitfold.models.graph import Model
from bitfold.models.hub import (
    ADAPTER_CONFIG,
    adapter_folder,
    download,
    load_tokenizer,
    model_folder,
    weight_files,
)
from bitfold.models.load import auto_class, load_folder, open_adapted, open_model
from bitfold.models.quantized import rotates_activations
from bitfold.tensorfile import loaded

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Candidate:
    name: str
    files: list[Path]  # of its weights
    load: Callable[[], Model]

    def open(self) -> Model:
        with _reading(self.name):
            return self.load()


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        # compressed-tensors draws progress bars that cannot be turned off.
        with contextlib.redirect_stderr(io.StringIO()):
            yield
    except BitfoldError as error:
        raise BitfoldError(f"{name}: {error}".replace("model.name: ", "")) from None
    except Exception as error:  # transformers and the readers under it raise many kinds.
        raise BitfoldError(f"{name} cannot be loaded: {first_line(error)}") from None


def find_candidate(name: str, original: ModelRef, float_file: str | None = None) -> Candidate:
    """Refuse a candidate that is not a form of the original, before any weight is read."""
    with _reading(name):
        path = Path(name).expanduser()
        if not path.exists() and (name.startswith((".", "/", "~")) or path.suffix == ".gguf"):
            raise BitfoldError("there is no such file or folder")
        if not path.exists():
            path = download(name, None, original.trust_remote_code)
        if path.is_file():
            return _gguf(name, path, original, float_file)
        if (path / ADAPTER_CONFIG).is_file():
            return _adapter(name, path, original)
        if (path / MANIFEST).is_file() or ((path / "config.json").is_file() and weight_files(path)):
            return _folder(name, path, original)
        files = (file for file in model_files(path) if file.suffix == ".gguf")
        if len(found := {parts_of(file)[0] for file in files}) == 1:
            return _gguf(name, found.pop(), original, float_file)
        if found:
            raise BitfoldError(f"it holds {some(sorted(f.name for f in found))}. Name one.")
        raise BitfoldError("it holds no weights with a config.json, no adapter and no GGUF file")


def _check_vocabulary(tokens: Mapping[int, str], original: ModelRef) -> None:
    """Added tokens may be spelt otherwise, as converters do."""
    tokenizer = load_tokenizer(original)
    for token, index in sorted(tokenizer.get_vocab().items(), key=lambda item: item[1]):
        if index >= len(tokens) and index in tokenizer.added_tokens_decoder:
            continue  # The embeddings may lack the last added tokens, and a GGUF file then does.
        is_added = index in tokenizer.added_tokens_decoder
        spellings = (token, token.replace("▁", " ")) if is_added else (token,)
        if tokens.get(index) not in spellings:
            raise BitfoldError(
                f"it has another vocabulary than {original.name}: token {index} is "
                f"{tokens.get(index)!r} in it, and {token!r} in the original"
            )


def _check_shapes(found: Shapes, expected: Shapes, original: ModelRef) -> None:
    for key in (*expected, *found):
        if found.get(key) != expected.get(key):
            shape, wanted = (list(s[key]) if key in s else "absent" for s in (found, expected))
            raise BitfoldError(
                f"it has another shape than {original.name}: {key} is {shape} in it, and {wanted} "
                "in the original"
            )


def _shapes(folder: Path, trust: bool) -> Shapes:
    config = AutoConfig.from_pretrained(folder, trust_remote_code=trust)
    with torch.device("meta"):
        model = auto_class(config).from_config(config, trust_remote_code=trust)
    return {key: tuple(tensor.shape) for key, tensor in model.state_dict().items()}


def _check_tokenizer_files(folder: Path, original: ModelRef) -> None:
    if any(folder.glob("tokenizer.*")) or any(folder.glob("vocab.*")):
        tokenizer = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=original.trust_remote_code
        )
        _check_vocabulary(
            {index: token for token, index in tokenizer.get_vocab().items()}, original
        )


def _folder(name: str, folder: Path, original: ModelRef) -> Candidate:
    trust = original.trust_remote_code
    _check_tokenizer_files(folder, original)
    if (folder / "config.json").is_file() and "quantization" in read_json(folder / "config.json"):
        changes = MlxFolder(folder, Sources(open_model(original), {})).changes()
        return Candidate(name, weight_files(folder), lambda: changes.apply(open_model(original)))
    _check_shapes(_shapes(folder, trust), _shapes(model_folder(original), trust), original)
    if (folder / MANIFEST).is_file():
        return Candidate(name, weight_files(folder), lambda: Standalone.load(folder, trust).model)
    config = AutoConfig.from_pretrained(folder, trust_remote_code=trust)
    if rotates_activations(getattr(config, "quantization_config", {})):
        raise BitfoldError("it rotates activations as it runs, which transformers would skip")
    return Candidate(name, weight_files(folder), partial(_unpacked, folder, trust))


def _unpacked(folder: Path, trust: bool) -> Model:
    model = load_folder(folder, trust)
    if not hasattr(model, "ct_decompress_hook"):
        return model
    from compressed_tensors.offload import remove_dispatch

    model.hf_quantizer.compressor.decompress_model(model)
    remove_dispatch(model)  # That has tied every module to the CPU.
    # It unpacks FP4 to bfloat16, whatever the model's type. `model.float()` is refused.
    return torch.nn.Module.float(model)


def _adapter(name: str, folder: Path, original: ModelRef) -> Candidate:
    from peft import PeftConfig, get_peft_model, get_peft_model_state_dict
    from peft.utils import load_peft_weights

    _check_tokenizer_files(folder, original)
    config, trust = PeftConfig.from_pretrained(folder), original.trust_remote_code
    if config.is_prompt_learning:
        raise BitfoldError("it learns a prompt, so it has no weights to compare")
    base = AutoConfig.from_pretrained(model_folder(original), trust_remote_code=trust)
    with warnings.catch_warnings(), torch.device("meta"):
        warnings.simplefilter("ignore")
        outline = get_peft_model(
            auto_class(base).from_config(base, trust_remote_code=trust), config
        )
        slots = get_peft_model_state_dict(outline, save_embedding_layers=False)
    stored = {key: tuple(t.shape) for key, t in load_peft_weights(str(folder), "cpu").items()}
    # peft would load one that lacks some of its layers, with a warning.
    optional = get_peft_model_state_dict(outline, save_embedding_layers=True)
    expected = {k: tuple(t.shape) for k, t in optional.items() if k in slots or k in stored}
    _check_shapes(stored, expected, original)

    def load() -> Model:
        folders = filter(None, [adapter_folder(original), folder])
        return open_adapted(original, list(map(Adapter, folders)))

    return Candidate(name, sorted(folder.glob("adapter_model.*")), load)


def _gguf(name: str, path: Path, original: ModelRef, float_file: str | None) -> Candidate:
    file, sources = GgufFile(path), Sources(open_model(original), {})
    _check_vocabulary(dict(enumerate(file.get("tokenizer.ggml.tokens") or ())), original)
    if float_file:
        template = matched_template(original, float_file)
    else:
        try:
            template = from_table(sources)
        except BitfoldError as error:
            raise BitfoldError(
                f"{error}. To score it, also give a float GGUF of {original.name} as --gguf-from"
            ) from None
    if file.architecture != template.architecture:
        raise BitfoldError(f"its architecture is {file.architecture}, not {template.architecture}")
    tensors = as_in_file(template, file, sources)
    found = used_shapes(file, tensors, template, sources)
    _check_shapes(found, {key: squeezed(tensor.shape) for key, tensor in tensors.items()}, original)
    for key in "rope.freq_base", "attention.head_count":
        stated = file.get(f"{file.architecture}.{key}")
        usual = template.keys.get(f"{template.architecture}.{key}")
        if stated and usual and not np.allclose(stated, usual.value, rtol=1e-6):
            raise BitfoldError(f"its {key} is {stated}, and the original's is {usual.value}")
    for key in template.given if template.fixed else ():
        if key not in file.tensors or not file.whole(key).equal(
            loaded(template.given[key]).float()
        ):
            raise BitfoldError(f"its {key} is not the float file's, and cannot be read back")

    def load() -> Model:
        return restored(file, tensors, sources).apply(open_model(original))

    return Candidate(name, parts_of(path), load)
