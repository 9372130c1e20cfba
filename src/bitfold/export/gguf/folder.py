"""A GGUF export: the model's file by either kind of template, a projector, and a Modelfile."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from gguf import GGUFValue, GGUFValueType

from bitfold.checkpoint.standalone import Standalone
from bitfold.config.jobs import ModelRef
from bitfold.config.layout import Outline, Storage
from bitfold.config.params import ExportParams
from bitfold.errors import BitfoldError, some
from bitfold.export.checksums import PROJECTOR, model_files
from bitfold.export.exporter import ExportInput, Written
from bitfold.export.gguf.from_file import from_file
from bitfold.export.gguf.from_table import add_metadata, from_table
from bitfold.export.gguf.ollama import modelfile
from bitfold.export.gguf.projector import check_projector, projector_of, projector_sources
from bitfold.export.gguf.template import Template, storage_of
from bitfold.export.gguf.tokenizer import rules_of, splitter
from bitfold.export.gguf.write import DRAFT_TYPE, Encoder, other_bytes, verify_file, write_file
from bitfold.export.sources import Sources, without_numbers
from bitfold.files import hash_file, parts_of, write_text
from bitfold.models.audit import carried_by
from bitfold.models.describe import adds_bos
from bitfold.models.graph import distinct_tensors
from bitfold.models.load import open_model

FILE, PROJECTOR_FILE = "model.gguf", f"{PROJECTOR}-model.gguf"


@contextmanager
def _about(key: str, path: str) -> Iterator[Path]:
    try:
        yield Path(path).expanduser()
    except BitfoldError as error:
        raise BitfoldError(
            f"export.{key}: {path} cannot be used: {error}".rstrip(".") + "."
        ) from None


@lru_cache(1)
def _matched(ref: str, path: Path, *_stamps: object) -> Template:
    """Both files are read whole, so one process does it once."""
    source = ModelRef.model_validate_json(ref)
    return from_file(path, Sources(open_model(source), carried_by(source)))


def matched_template(ref: ModelRef, float_file: str) -> Template:
    """Return the template of a float file, which is matched with the model before any change."""
    fields = {"name", "revision", "fingerprint", "trust_remote_code", "base"}
    with _about("gguf_from", float_file) as path:
        stamps = (part.stat().st_mtime_ns for part in parts_of(path))
        return _matched(ref.model_dump_json(include=fields), path.resolve(), *stamps)


def _encoder(final: Standalone, settings: ExportParams) -> tuple[Encoder, Sources]:
    sources = Sources(final.model, final.changes.carried)
    if not settings.gguf_from:
        return Encoder(add_metadata(from_table(sources), final), final, sources), sources
    template, ref = matched_template(final.ref, settings.gguf_from), final.ref
    # The keys are the float file's, but for what the user has set otherwise.
    keys = dict(template.keys)
    if ref.chat_template:
        keys["tokenizer.chat_template"] = GGUFValue(ref.chat_template, GGUFValueType.STRING)
    if ref.add_bos != adds_bos(final.model, final.tokenizer):
        keys["tokenizer.ggml.add_bos_token"] = GGUFValue(ref.add_bos, GGUFValueType.BOOL)
    return Encoder(replace(template, keys=keys), final, sources), sources


def inspect_model(final: Standalone, settings: ExportParams) -> Storage:
    if settings.mmproj:
        with _about("mmproj", settings.mmproj) as path:
            check_projector(path, final)
    sources = Sources(final.model, final.changes.carried)
    if settings.gguf_from:
        return storage_of(matched_template(final.ref, settings.gguf_from), sources)
    try:
        template = from_table(sources)
        splitter(rules_of(final.tokenizer, final.tokenizer_source))
    except BitfoldError as error:
        return Storage(obstacle=str(error))
    return storage_of(template, sources)


def outline_of(final: Standalone, settings: ExportParams) -> Outline:
    encoder, sources = _encoder(final, settings)
    tensors = (
        encoder.template.tensors[name] for name in filter(encoder.is_of_model, encoder.names)
    )
    keys = (piece.key for tensor in tensors for piece in tensor.pieces)
    shapes = {key: list(sources.stored(key).shape) for key in keys}
    template, config = encoder.template, final.model.config.get_text_config()
    counts = {
        key.removeprefix(f"{template.architecture}."): stated.value
        for key, stated in template.keys.items()
        if key.startswith(f"{template.architecture}.") and _is_count(stated.value)
    }
    return Outline(
        shapes=shapes,
        header_bytes=other_bytes(encoder),
        keys=counts,
        slides=[kind == "sliding_attention" for kind in getattr(config, "layer_types", None) or ()],
    )


def _is_count(value: object) -> bool:
    return all(type(item) is int for item in (value if isinstance(value, list) else [value]))


def write_folder(given: ExportInput, folder: Path) -> Written:
    final, settings = given.final, given.settings
    encoder, sources = _encoder(final, settings)
    template = encoder.template
    changed = {*final.changes.floats, *(f"{name}.weight" for name in final.changes.layers)}
    if lost := changed.intersection(template.fixed):
        _check_unchanged(sorted(lost), sources, final.ref)
    kinds = write_file(encoder, folder / FILE)
    remarks = [*template.remarks, *storage_of(template, sources).notes]

    left = [key for key in distinct_tensors(final.model) if key not in sources]
    if settings.mmproj:
        shutil.copyfile(Path(settings.mmproj).expanduser(), folder / PROJECTOR_FILE)
        left = []
    elif projector := projector_of(final):
        write_file(Encoder(projector, final, sources), folder / PROJECTOR_FILE)
        left = [key for key in left if not key.startswith(projector_sources(final))]
    has_projector, first = (folder / PROJECTOR_FILE).exists(), model_files(folder)[0].name
    if modules := sorted({".".join(key.split(".")[:2]) for key in left}):
        holds = "the text model and its vision tower" if has_projector else "only the text model"
        remarks.append(
            f"It holds {holds}, without {some(modules)}. --mmproj adds a projector of yours."
        )
    used = {piece.key for tensor in template.tensors.values() for piece in tensor.pieces}
    if used & sources.carried:
        remarks.append(f"Its draft layers are rounded to nearest, in {DRAFT_TYPE}.")
    if unused := [key for key in sources.carried if key not in used]:
        remarks.append(f"It lacks {without_numbers(unused)}, which llama.cpp would not use.")
    if "TQ1_0" in kinds:
        remarks.append("llama.cpp multiplies TQ1_0 only on a CPU, and Ollama lacks it.")
    if first != FILE:
        remarks.append(
            f"It comes in shards, and llama.cpp is given the first. For Ollama, join them with "
            f"`llama-gguf-split --merge {first} {FILE}`."
        )
    write_text(
        folder / "Modelfile", modelfile(FILE, final.model.generation_config, final.tokenizer)
    )
    return Written(encoder.widening(), remarks)


def _check_unchanged(keys: list[str], sources: Sources, ref: ModelRef) -> None:
    original = Sources(open_model(ref), {})
    for key in keys:
        rows = range(sources.shape(key)[0])
        if not sources.read(key, rows).float().equal(original.read(key, rows).float()):
            raise BitfoldError(
                f"{key} has changed, and the file would hold the float file's values"
            )


def verify_folder(given: ExportInput, folder: Path) -> float:
    final, settings, file = given.final, given.settings, folder / PROJECTOR_FILE
    encoder, sources = _encoder(final, settings)
    errors = [verify_file(encoder, model_files(folder)[0])]
    if settings.mmproj:
        if hash_file(file) != hash_file(Path(settings.mmproj).expanduser()):
            raise BitfoldError(f"{file.name} differs from {settings.mmproj}")
    elif projector := projector_of(final):
        errors.append(verify_file(Encoder(projector, final, sources), file))
    return max(errors)
