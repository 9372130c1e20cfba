"""Finding a model's files, in a folder or on the hub. No torch import."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from bitfold.config.jobs import ModelRef
from bitfold.console import notice
from bitfold.errors import BitfoldError, first_line
from bitfold.files import read_json

SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "README.md"]
SMALL_FILES += ["LICEN[CS]E*", "NOTICE*"]
TEMPLATES = "additional_chat_templates/*.jinja"
OTHER_LAYOUTS = ["*/*", "consolidated*"]
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tekken.json", "*.model", "*.tiktoken"),
    *("chat_template.jinja", TEMPLATES),
)
ADAPTER_CONFIG = "adapter_config.json"
OTHER_FILES = "*processor_config.json", "chat_template.json", "LICEN[CS]E*", "NOTICE*"


def _folder(ref: ModelRef) -> Path:
    if ref.revision is None:
        return Path(ref.name)
    with_weights = not ref.weightless
    return cached_snapshot(ref.name, ref.revision, with_weights) or download(
        ref.name, ref.revision, ref.trust_remote_code, with_weights
    )


def model_folder(ref: ModelRef) -> Path:
    """Return the folder with the model's config and weights. For an adapter it is its base's."""
    return _folder(ref.base or ref)


def adapter_folder(ref: ModelRef) -> Path | None:
    return _folder(ref) if ref.base else None


def tokenizer_folder(ref: ModelRef) -> Path:
    """An adapter that was saved with a tokenizer may have been trained with tokens of its own."""
    folder = adapter_folder(ref)
    return folder if folder and (folder / "tokenizer_config.json").is_file() else model_folder(ref)


def base_of(folder: Path) -> tuple[str, str | None] | None:
    """Return the name and revision of the base, if the folder holds a peft adapter."""
    if not (file := folder / ADAPTER_CONFIG).is_file():
        return None
    if any(not weights.name.startswith("adapter_") for weights in weight_files(folder)):
        raise BitfoldError(
            f"model.name: {folder} holds both a model and an adapter, which may or may not have "
            "been merged into it. Move the adapter to a folder of its own."
        )
    try:
        stated = read_json(file)
        name, revision = stated["base_model_name_or_path"], stated.get("revision")
    except (ValueError, KeyError, TypeError) as error:
        raise BitfoldError(f"model.name: {file} is damaged ({first_line(error)})") from None
    if not (name and isinstance(name, str)):
        raise BitfoldError(f"model.name: {file} names no base. Set its base_model_name_or_path.")
    return name, revision


def quantization_of(folder: Path) -> dict[str, Any]:
    config = read_json(folder / "config.json")
    parts = config, config.get("text_config") or {}
    return next((p["quantization_config"] for p in parts if p.get("quantization_config")), {})


def model_files(name: str, with_base: bool = True) -> list[Path]:
    """Return the files that a run reads from a model's folder. For a hub id there are none."""
    if not (folder := Path(name).expanduser()).is_dir():
        return []
    patterns = *TOKENIZER_FILES, *OTHER_FILES, "*config.json", "*.index.json", "README.md", "*.py"
    small_files = {file for pattern in patterns for file in folder.glob(pattern) if file.is_file()}
    base = base_of(folder) if with_base else None
    of_base = model_files(base[0], with_base=False) if base else []
    return sorted({*small_files, *weight_files(folder), *folder.glob("adapter_model.*"), *of_base})


def read_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    """Load a tokenizer as transformers does, with the processor's chat template if it has none."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    for file in (folder / "chat_template.json", folder / "processor_config.json"):
        if not tokenizer.chat_template and file.is_file():
            tokenizer.chat_template = read_json(file).get("chat_template")
    return tokenizer


def with_stored_rules(tokenizer: Any, folder: Path) -> Any:
    """Make a tokenizer split text as its tokenizer.json says, in place.

    The model was trained so, and llama.cpp runs it so. transformers 5 rebuilds some tokenizers
    from their class, and loses steps such as SmolLM2's splitting of digits.
    """
    from tokenizers import Tokenizer

    backend = getattr(tokenizer, "backend_tokenizer", None)
    file = folder / "tokenizer.json"
    if backend and file.is_file():
        stored = Tokenizer.from_file(str(file))
        for step in ("normalizer", "pre_tokenizer", "model", "decoder"):
            setattr(backend, step, getattr(stored, step))
    return tokenizer


def load_tokenizer(ref: ModelRef) -> Any:
    folder = tokenizer_folder(ref)
    tokenizer = with_stored_rules(read_tokenizer(folder, ref.trust_remote_code), folder)
    if ref.chat_template:
        tokenizer.chat_template = ref.chat_template
    return tokenizer


def _card_header(folder: Path | None, keys: Iterable[str]) -> dict[str, Any]:
    from huggingface_hub import metadata_load
    from yaml import YAMLError

    if not folder or not (folder / "README.md").is_file():
        return {}
    try:
        stated = metadata_load(folder / "README.md") or {}
    except (ValueError, YAMLError) as error:
        raise BitfoldError(
            f"the header of {folder / 'README.md'} cannot be read ({first_line(error)}), so the "
            "export would lose the licence that it states. Mend the header."
        ) from None
    return {key: stated[key] for key in keys if stated.get(key)}


def licence_of(folder: Path | None) -> dict[str, Any]:
    """Return what a model's card says of its licence, under the Hub's keys."""
    return _card_header(folder, ("license", "license_name", "license_link"))


def public_header(ref: ModelRef, source: Path | None) -> dict[str, Any]:
    """Return what an export may repeat of the source's card. A local one may name paths."""
    origins = ("base_model", "datasets") if ref.revision else ()
    return _card_header(source, ("tags", "pipeline_tag", "language", *origins)) | licence(
        ref, source
    )


def licence(ref: ModelRef, source: Path | None) -> dict[str, Any]:
    """Return the licence of a model whose weights are in `source`. An adapter may have its own."""
    return licence_of(adapter_folder(ref) if source else None) or licence_of(source)


def cached_snapshot(name: str, revision: str | None, with_weights: bool = True) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    for file in "config.json", ADAPTER_CONFIG:
        config = try_to_load_from_cache(name, file, revision=revision)
        if isinstance(config, str) and (not with_weights or _has_all_weights(Path(config).parent)):
            return Path(config).parent
    return None


def _has_all_weights(folder: Path) -> bool:
    """Return whether every shard is there. A download that broke off leaves only some."""
    files = weight_files(folder) or list(folder.glob("adapter_model.bin"))
    numbered = files and re.search(r"-of-(\d+)\.", files[0].name)
    return len(files) >= (int(numbered[1]) if numbered else 1)


def weight_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))


def _fetch(name: str, revision: str | None, with_code: bool, with_weights: bool) -> Path:
    """Download a model file by file, as transformers does, and return its folder.

    Some mirrors lack a call that `snapshot_download` makes.
    """
    from huggingface_hub import HfApi, hf_hub_download
    from huggingface_hub.utils import filter_repo_objects

    listing = HfApi().model_info(name, revision=revision, timeout=10).siblings or []
    names = [file.rfilename for file in listing]
    groups = [[*SMALL_FILES, "*.py"] if with_code else SMALL_FILES]
    if with_weights:  # The weights come last, so that a copy with all of them is whole.
        safe = any(file.endswith(".safetensors") for file in names)
        groups.append(["*.safetensors"] if safe else ["pytorch_model*.bin", "adapter_model.bin"])
    first, *rest = [
        file
        for wanted in groups
        for file in filter_repo_objects(names, allow_patterns=wanted, ignore_patterns=OTHER_LAYOUTS)
    ] or ["config.json"]
    folder = Path(hf_hub_download(name, first, revision=revision)).parent
    for file in *filter_repo_objects(names, allow_patterns=TEMPLATES), *rest:
        hf_hub_download(name, file, revision=folder.name)  # one commit, even if the branch moves
    return folder


def download(name: str, revision: str | None, with_code: bool, with_weights: bool = True) -> Path:
    """Bring a hub model up to date in the local cache, or use the cache if the hub is silent."""
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError

    try:
        return _fetch(name, revision, with_code, with_weights)
    except HFValidationError:
        raise BitfoldError(f"model.name: {name} is neither a folder nor a hub id") from None
    except Exception as error:  # The hub's client raises its HTTP library's own errors.
        if cached := cached_snapshot(name, revision, with_weights):
            notice(f"the hub did not answer for {name}; using the copy in the local cache")
            return cached
        if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404):
            raise BitfoldError(
                f"model.name: {name} is not a folder, and the hub will not serve it "
                f"(HTTP {error.response.status_code}). Check the name and model.revision; "
                "for a gated or private model, run `hf auth login`."
            ) from None
        raise BitfoldError(
            f"model.name: {name} is neither a folder nor in the local cache, and its download "
            f"failed ({first_line(error)}). Connect and rerun; finished files are kept."
        ) from None
