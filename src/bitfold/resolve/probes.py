"""The questions that need torch. Only `probing` calls these."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from bitfold.errors import BitfoldError, first_line
from bitfold.export.gguf_model import obstacle
from bitfold.models.inspection import describe
from bitfold.models.loading import load_folder


def inspect_model(name: str, folder: Path, trust_remote_code: bool) -> dict[str, Any]:
    try:
        # In the stored dtype the weights are mapped, not read.
        model = load_folder(folder, trust_remote_code, dtype="auto")
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except BitfoldError:
        raise
    except Exception as error:  # transformers and the readers under it raise many kinds.
        remote = "trust_remote_code" in str(error)
        cause = (
            "it needs its own code; see model.trust_remote_code" if remote else first_line(error)
        )
        raise BitfoldError(f"model.name: transformers cannot load {name}: {cause}") from None
    if not tokenizer("a b", add_special_tokens=False)["input_ids"]:
        raise BitfoldError(f"model.name: {name} has no tokenizer files")
    layout = describe(model, tokenizer)
    return layout.model_copy(update={"gguf_obstacle": obstacle(model, tokenizer)}).model_dump()


def gpu_memory() -> int:
    return torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else 0


def task_names(include_path: str | None) -> dict[str, str]:
    """The harness's own tasks, or those in a folder, each with its kind."""
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=include_path, include_defaults=include_path is None)
    return {name: entry.kind.name.lower() for name, entry in manager.task_index.items()}
