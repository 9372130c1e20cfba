"""The model as a writer of its own text, with a store that outlives the run."""

from functools import partial
from typing import Any

from huggingface_hub import cached_assets_path
from transformers import AutoConfig

from bitfold.config.jobs import ModelRef
from bitfold.data.sampler import Sampler
from bitfold.errors import BitfoldError, first_line
from bitfold.models.hub import model_folder
from bitfold.models.load import open_model
from bitfold.run.resolve.code import code_fingerprint
from bitfold.run.workspace import Workspace
from bitfold.store import JsonStore


def open_sampler(
    ref: ModelRef, tokenizer: Any, workspace: Workspace, memory_gb: float | None = None
) -> Sampler:
    try:
        folder = cached_assets_path("bitfold", subfolder="samples")
    except (OSError, ValueError) as error:
        raise BitfoldError(
            f"the text that the model writes cannot be kept ({first_line(error)}). Set "
            "HF_ASSETS_CACHE to a folder that you can write to."
        ) from None
    code = code_fingerprint("bitfold.models.sampling")
    store = JsonStore(folder).within("model", ref.fingerprint, code)
    config = AutoConfig.from_pretrained(model_folder(ref), trust_remote_code=ref.trust_remote_code)
    opener = partial(open_model, ref, workspace.models)
    return Sampler(opener, tokenizer, config, ref.weights, store, memory_gb)
