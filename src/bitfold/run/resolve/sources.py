"""Pinning the model and the data: files by content, and what is on the hub by commit."""

import glob
import re
from pathlib import Path

from bitfold.config.jobs import ModelRef, Source
from bitfold.config.layout import Layout
from bitfold.config.params import SELF, ExportParams, ModelParams
from bitfold.console import notice
from bitfold.data.builtin import BUILTINS, builtin_rows
from bitfold.data.folders import files_of_split
from bitfold.data.readers import READABLE_KINDS, cached_commit
from bitfold.data.textfiles import file_kind, read_lines
from bitfold.errors import BitfoldError, first_line, some, suggest
from bitfold.files import hash_values, missing, visible_files
from bitfold.models.hub import (
    ADAPTER_CONFIG,
    TEMPLATES,
    base_of,
    download,
    licence_of,
    model_folder,
    quantization_of,
    weight_files,
)
from bitfold.run.resolve.probe import export_files, model_layout
from bitfold.run.workspace import Workspace

HUB_SET = re.compile(r"hub:([^:@]+)(?:@([^:]+))?(?::([^:]*))?(?::([^:]+))?")
DVC_POINTER = ".dvc"
NOT_LOADED = (".md", ".gguf", ".onnx", ".h5", ".msgpack", ".pt", ".pth")


def resolve_model(
    params: ModelParams, workspace: Workspace, export: ExportParams | None = None
) -> tuple[ModelRef, Layout]:
    export = export or ExportParams()
    export_files(export, workspace)  # A missing one is named before the model is downloaded.
    trust = params.trust_remote_code
    ref, folder = _pinned(params.name, params.revision, trust, workspace)
    if named := base_of(folder):
        try:
            name, revision = named
            revision = None if Path(name).expanduser().is_dir() else revision
            base, base_folder = _pinned(name, revision, trust, workspace)
            if base_of(base_folder):
                raise BitfoldError(f"{name} is an adapter too")
        except BitfoldError as error:
            raise BitfoldError(
                f"model.name: {ref.name} is an adapter, and its base cannot be used: "
                f"{str(error).removeprefix('model.name: ').rstrip('.')}. To name another, set "
                f"base_model_name_or_path in its {ADAPTER_CONFIG}."
            ) from None
        fingerprint = hash_values(ref.fingerprint, base.fingerprint)
        ref = ref.model_copy(update={"base": base, "fingerprint": fingerprint})
    ref = ref.model_copy(update={"chat_template": read_template(params)})
    layout = model_layout(ref, export, workspace)
    if method := quantization_of(model_folder(ref)).get("quant_method"):
        notice(
            f"the source is quantized ({method}). The original that scores are compared with has "
            "its decoded weights, and activations in float"
        )
    return described(ref, layout, params), layout


def _pinned(
    name: str, asked: str | None, trust: bool, workspace: Workspace
) -> tuple[ModelRef, Path]:
    """Return a model or an adapter, at the revision that is `asked`, and its folder."""
    revision, weightless = None, workspace.weightless
    folder = Path(name).expanduser()
    if folder.suffix.lower() == ".gguf" and not folder.is_dir():
        raise _is_gguf(name)
    if folder.is_dir():
        if asked:
            raise BitfoldError(f"model.revision is for hub models, and {name} is a folder")
        workspace.check_outside(folder, "model.name")
        name = str(folder)
        found = sorted([*folder.glob("[!.]*"), *folder.glob(TEMPLATES)])
        files = [file for file in found if file.is_file() and file.suffix not in NOT_LOADED]
        files = [folder / "config.json"] if weightless else files
        fingerprint = hash_values({f.name: workspace.hash(f) for f in files if f.is_file()})
    elif name.startswith((".", "/", "~")) or folder.exists():
        raise missing("model.name", name, "a folder")
    else:
        folder = download(name, asked, trust, not weightless)
        fingerprint = revision = folder.name
    if (folder / ADAPTER_CONFIG).is_file():
        if not (weightless or any(folder.glob("adapter_model.*"))):
            raise BitfoldError(f"model.name: {name} has an {ADAPTER_CONFIG}, but no adapter_model")
    elif not (folder / "config.json").is_file() or not (weightless or weight_files(folder)):
        if any(folder.glob("*.gguf")) or (revision and "gguf" in name.lower()):
            raise _is_gguf(name)
        raise BitfoldError(f"model.name: {name} needs a config.json and safetensors weights")
    licence_of(folder)  # The export will need it.
    pins = {"revision": revision, "fingerprint": fingerprint, "weightless": weightless}
    return ModelRef.model_validate({"name": name, "trust_remote_code": trust} | pins), folder


def _is_gguf(name: str) -> BitfoldError:
    return BitfoldError(
        f"model.name: {name} is a model in GGUF. To quantize, start from the source's weights: "
        "the hub id or the folder that it was made from. To score it against those, use "
        "`bitfold eval ORIGINAL FILE.gguf`."
    )


def read_template(params: ModelParams) -> str | None:
    if params.chat_template is None:
        return None
    if not (path := Path(params.chat_template).expanduser()).is_file():
        raise missing("model.chat_template", params.chat_template, "a file")
    return "".join(read_lines(path))


def described(ref: ModelRef, layout: Layout, params: ModelParams) -> ModelRef:
    add_bos = layout.adds_bos if params.add_bos is None else params.add_bos and layout.has_bos
    return ref.model_copy(
        update={"dtype": layout.dtype, "weights": layout.weights, "add_bos": add_bos}
    )


def resolve_sources(
    entries: str | list[str], key: str, split: str, workspace: Workspace
) -> list[Source]:
    """`split` is the one that a built-in or hub set gives if the entry names none."""
    listed = [entries] if isinstance(entries, str) else entries
    if listed.count(SELF) > 1:
        raise BitfoldError(f"{key} repeats {SELF}; for more of it, raise data.self_tokens")
    return [_source(entry, key, split, workspace) for entry in listed]


def _source(entry: str, key: str, split: str, workspace: Workspace) -> Source:
    if entry == SELF:
        if split != "train":
            raise BitfoldError(f"{key}: {SELF} is for data.train only. For a folder, write ./self")
        openings = hash_values(builtin_rows("builtin:mix", split))
        return Source(kind="self", name=entry, fingerprint=openings)
    if entry.startswith("builtin:"):
        if entry not in BUILTINS:
            raise BitfoldError(f"{key}: there is no {entry}.{suggest(entry, BUILTINS)}")
        fingerprint = hash_values(builtin_rows(entry, split))
        return Source(kind="builtin", name=entry, split=split, fingerprint=fingerprint)
    if entry.startswith("hub:"):
        return _hub_source(entry, key, split)
    files = {str(file): workspace.hash(file) for file in _files(entry, key, split)}
    fingerprint = hash_values(list(files.values()))
    return Source(kind="files", name=entry, split=split, fingerprint=fingerprint, files=files)


def _files(entry: str, key: str, split: str) -> list[Path]:
    path = Path(entry).expanduser()
    # A name that exists is taken as it stands, brackets and all.
    matches = [path] if path.exists() else map(Path, sorted(glob.glob(str(path), recursive=True)))
    found = (file for m in matches for file in (visible_files(m) if m.is_dir() else [m]))
    files = [file for file in dict.fromkeys(found) if file.suffix != DVC_POINTER]
    if path.is_dir():
        files = files_of_split(path, files, split, key)
    if not files:
        raise missing(key, entry, "a file, a folder with files, or a pattern that matches any")
    if strange := [str(file) for file in files if file_kind(file) not in READABLE_KINDS]:
        raise BitfoldError(
            f"{key}: cannot tell the type of {some(strange)}. Known: {' '.join(READABLE_KINDS)}, "
            "also as .gz or .zst. A pattern such as folder/*.txt leaves other files out."
        )
    return files


def _hub_source(entry: str, key: str, usual_split: str) -> Source:
    from huggingface_hub import HfApi

    parsed = HUB_SET.fullmatch(entry)
    if not parsed:
        raise BitfoldError(f"{key}: {entry} should read hub:NAME[@REVISION][:CONFIG[:SPLIT]]")
    name, revision, config, split = parsed.groups()
    if not re.fullmatch(r"[0-9a-f]{40}", revision or ""):
        try:
            revision = HfApi().dataset_info(name, revision=revision, timeout=10).sha
        except Exception as error:  # The hub's client raises its HTTP library's own errors.
            # The cache knows its copy's commit, but not which branch or tag that was.
            if revision or not (revision := cached_commit(name, config or None)):
                raise BitfoldError(
                    f"{key}: the hub did not serve the data set {name} ({first_line(error)}). "
                    "Check the name and the connection, or use local files."
                ) from None
            notice(f"the hub did not answer for {name}; using the copy in the local cache")
    return Source(
        kind="hub",
        name=name,
        config=config or None,
        split=split or usual_split,
        fingerprint=revision,
    )


def resolve_rows(rows: list[int] | str | None) -> list[int] | None:
    """Return the indices of `data.rows`, which is a list or a file."""
    if not isinstance(rows, str):
        return rows
    if not Path(rows).is_file():
        raise missing("data.rows", rows, "a file")
    indices = []
    for number, line in enumerate(read_lines(Path(rows)), 1):
        for word in re.findall(r"[^\s,\[\]]+", line):
            if not word.isdecimal():
                raise BitfoldError(f"{rows}, line {number}: {word!r} is not a row index")
            indices.append(int(word))
    if not indices:
        raise BitfoldError(f"data.rows: {rows} holds no index")
    return indices
