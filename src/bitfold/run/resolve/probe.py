"""The questions that need torch. Their answers are kept, so that a rerun does not import it."""

import json
import os
import platform
import time
from collections.abc import Callable
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

from bitfold.config.jobs import ModelRef
from bitfold.config.layout import Layout, Outline
from bitfold.config.params import ExportParams
from bitfold.devices import Hardware, best_device, gpu_memory, has_bfloat16, traits
from bitfold.errors import BitfoldError, first_line
from bitfold.export.exporter import SizedExporter
from bitfold.export.table import exporter, inspect
from bitfold.files import hash_values, missing, parts_of
from bitfold.models.hub import (
    load_tokenizer,
    model_folder,
    public_header,
    quantization_of,
    tokenizer_folder,
)
from bitfold.run.resolve.code import code_fingerprint, library_versions
from bitfold.run.workspace import Workspace


def _remembered(workspace: Workspace, ask: Callable[[], Any], *key: Any) -> Any:
    code = code_fingerprint(__name__), library_versions(__name__)
    return workspace.memo("probes").get(hash_values(key, code)[:24], ask)


def export_files(settings: ExportParams, workspace: Workspace) -> dict[str, str]:
    """Return the hash of each file that the settings name."""
    hashes = {}
    for key, name in settings.files.items():
        for part in parts_of(Path(name).expanduser()):
            if not part.is_file():
                raise missing(f"export.{key}", str(part), "a file")
            workspace.check_outside(part, f"export.{key}")
            hashes[str(part)] = workspace.hash(part)
    return hashes


def _files_key(settings: ExportParams, workspace: Workspace) -> object:
    return list(settings.files), list(export_files(settings, workspace).values())


def model_layout(ref: ModelRef, settings: ExportParams, workspace: Workspace) -> Layout:
    ask = partial(_inspect, ref, settings, workspace)
    key = ref.fingerprint, ref.trust_remote_code, ref.chat_template
    found = _remembered(workspace, ask, "model", *key, _files_key(settings, workspace))
    return Layout.model_validate_json(json.dumps(found))


def _inspect(ref: ModelRef, settings: ExportParams, workspace: Workspace) -> dict[str, Any]:
    from bitfold.checkpoint.changes import Changes
    from bitfold.checkpoint.standalone import Standalone
    from bitfold.models.audit import FLOAT16_MAX, SourceFiles
    from bitfold.models.describe import describe
    from bitfold.models.graph import stored_matrix_of
    from bitfold.models.load import open_model, stored_dtype

    try:
        is_in_range, carried = True, {}
        if not ref.weightless:
            source = SourceFiles(model_folder(ref), ref.trust_remote_code)
            source.check_names()
            is_in_range, carried = source.check_values() and not ref.base, source.carried()
        model, tokenizer = open_model(ref, workspace.models), load_tokenizer(ref)
    except BitfoldError:
        raise
    except Exception as error:  # transformers and the readers under it raise many kinds.
        remote = "trust_remote_code" in str(error)
        cause = (
            "it needs its own code; see model.trust_remote_code" if remote else first_line(error)
        )
        raise BitfoldError(f"model.name: transformers cannot load {ref.name}: {cause}") from None
    # Without its files a tokenizer loads all the same, with little but its special tokens.
    if not any((tokenizer_folder(ref) / name).is_file() for name in _vocabulary_files(tokenizer)):
        raise BitfoldError(f"model.name: {ref.name} has no tokenizer files")
    layout = describe(model, tokenizer, stored_dtype(ref), ref.weightless)
    if quantization_of(model_folder(ref)).get("quant_method") == "mxfp4" and not ref.base:
        packed = {"source_type": "MXFP4"}
        experts = {
            name: target.model_copy(update=packed) for name, target in layout.experts.items()
        }
        layout = layout.model_copy(update={"layers": layout.layers | experts})
    matrices = () if is_in_range else layout.targets
    final = Standalone(ref, model, Changes(carried=carried), tokenizer, model_folder(ref))
    return layout.model_dump() | {
        "storage": {name: found.model_dump() for name, found in inspect(final, settings).items()},
        "has_adapter": bool(ref.base),
        "carried": {key: (t.shape, t.dtype.itemsize) for key, t in carried.items()},
        "huge": [
            name
            for name in matrices
            if stored_matrix_of(model.get_submodule(name)).abs().max() > FLOAT16_MAX
        ],
    }


def _vocabulary_files(tokenizer: Any) -> list[str]:
    """A tokenizer that reads bytes, as ByT5's does, has no file but its config."""
    named = list(tokenizer.vocab_files_names.values())
    return [*named, "tokenizer.json", "tekken.json"] if named else ["config.json"]


def model_outline(ref: ModelRef, settings: ExportParams, workspace: Workspace) -> Outline:
    export = settings.formats[0]

    def ask() -> dict[str, Any]:
        from bitfold.checkpoint.changes import Changes
        from bitfold.checkpoint.standalone import Standalone
        from bitfold.models.audit import carried_by
        from bitfold.models.load import open_model

        model, sized = open_model(ref, workspace.models), exporter(export)
        assert isinstance(sized, SizedExporter)
        changes = Changes(carried=carried_by(ref))
        final = Standalone(ref, model, changes, load_tokenizer(ref), model_folder(ref))
        return sized.outline(final, settings).model_dump()

    key = (
        ref.model_dump(),
        export,
        public_header(ref, model_folder(ref)),
        _files_key(settings, workspace),
    )
    return Outline.model_validate(_remembered(workspace, ask, "outline", *key))


def hardware(workspace: Workspace, asked: str) -> Hardware:
    """Return the device that `resources.device` means here."""

    def ask() -> tuple[str, int, bool]:
        device = best_device()
        return device.type, gpu_memory(device), has_bfloat16(device)

    return Hardware(*_remembered(workspace, ask, "device", asked, _machine()))


def product_speeds(workspace: Workspace, kind: str) -> list[float]:
    """Return the operations a second of a large product, in float32 and at its fastest."""

    def ask() -> list[float]:
        import torch

        from bitfold.layers.product import product

        device, speeds = best_device(), []
        side = traits(device).tokens_per_batch
        for dtype in (torch.float32, torch.bfloat16)[: 2 if has_bfloat16(device) else 1]:
            matrix, seconds = torch.ones(side, side, dtype=dtype, device=device), []
            for _ in range(16):
                started = time.perf_counter()
                product(matrix, matrix.T)[0, 0].item()  # That waits for a GPU.
                seconds.append(time.perf_counter() - started)
            speeds.append(2 * side**3 / median(seconds))
        return [speeds[0], max(speeds)]

    threads = os.environ.get("OMP_NUM_THREADS")
    return list(_remembered(workspace, ask, "speed", kind, _machine(), threads))


def _machine() -> object:
    """Only torch can tell what a machine has. The devices' names say when to ask it again."""
    devices = sorted(
        str(path) for name in ("nvidia*", "dxg", "kfd") for path in Path("/dev").glob(name)
    )
    return platform.node(), os.environ.get("CUDA_VISIBLE_DEVICES"), version("torch"), devices


def task_names(include_path: str | None, fingerprint: str, workspace: Workspace) -> dict[str, str]:
    """Return lm-eval's tasks, or those in a folder, each with its kind."""
    ask = partial(_index_tasks, include_path, fingerprint)
    return dict(_remembered(workspace, ask, "tasks", fingerprint))


@cache
def _index_tasks(include_path: str | None, fingerprint: str) -> dict[str, str]:
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=include_path, include_defaults=include_path is None)
    return {name: entry.kind.name.lower() for name, entry in manager.task_index.items()}
