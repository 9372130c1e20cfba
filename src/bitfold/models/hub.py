"""Finding a model's files, in a folder or on the hub. No torch import."""

import re
from pathlib import Path
from typing import Any

from bitfold.config.jobs import ModelRef
from bitfold.console import notice
from bitfold.errors import BitfoldError, first_line

SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "README.md"]
SMALL_FILES += ["LICEN[CS]E*", "NOTICE*"]
TEMPLATES = "additional_chat_templates/*.jinja"
OTHER_LAYOUTS = ["*/*", "consolidated*"]


def model_folder(ref: ModelRef) -> Path:
    if ref.revision is None:
        return Path(ref.name)
    return cached_snapshot(ref.name, ref.revision) or download(
        ref.name, ref.revision, ref.trust_remote_code
    )


def load_tokenizer(ref: ModelRef) -> Any:
    from transformers import AutoTokenizer

    found = AutoTokenizer.from_pretrained(
        model_folder(ref), trust_remote_code=ref.trust_remote_code
    )
    if ref.chat_template:
        found.chat_template = ref.chat_template
    return found


def licence_of(folder: Path | None) -> dict[str, Any]:
    """What a model's card says of its licence, under the Hub's keys."""
    from huggingface_hub import metadata_load
    from yaml import YAMLError

    if not folder or not (folder / "README.md").is_file():
        return {}
    try:
        stated = metadata_load(folder / "README.md") or {}
    except (ValueError, YAMLError) as error:
        notice(f"the licence in {folder / 'README.md'} cannot be read: {first_line(error)}")
        return {}
    return {
        key: stated[key] for key in ("license", "license_name", "license_link") if stated.get(key)
    }


def cached_snapshot(name: str, revision: str | None, with_weights: bool = True) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(name, "config.json", revision=revision)
    if isinstance(config, str) and (not with_weights or _has_all_weights(Path(config).parent)):
        return Path(config).parent
    return None


def _has_all_weights(folder: Path) -> bool:
    """A download that broke off leaves some of the shards."""
    files = weight_files(folder)
    numbered = files and re.search(r"-of-(\d+)\.", files[0].name)
    return len(files) >= (int(numbered[1]) if numbered else 1)


def weight_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))


def _fetch(name: str, revision: str | None, with_code: bool, with_weights: bool) -> Path:
    """File by file, as transformers does: some mirrors lack a call that snapshot_download makes."""
    from huggingface_hub import HfApi, hf_hub_download
    from huggingface_hub.utils import filter_repo_objects

    listing = HfApi().model_info(name, revision=revision, timeout=10).siblings or []
    names = [file.rfilename for file in listing]
    safe = any(file.endswith(".safetensors") for file in names)
    small = SMALL_FILES + ["*.py"] * with_code
    weights = ["*.safetensors"] if safe else ["pytorch_model*.bin", "adapter_model.bin"]
    # The weights come last, so that a copy with all of them is whole.
    first, *rest = [
        file
        for wanted in [small] + [weights] * with_weights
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
