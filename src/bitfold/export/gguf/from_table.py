"""A template from bitfold's table of architectures, with nothing else to install."""

import math
import re
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import yaml
from gguf import GGUFValue, GGUFValueType

from bitfold.checkpoint.standalone import Standalone
from bitfold.errors import BitfoldError, some
from bitfold.export.gguf.architectures import ARCHITECTURES, Architecture, Keys
from bitfold.export.gguf.rope import (
    rope_keys,
    rope_obstacles,
    rope_remarks,
    rope_tensors,
)
from bitfold.export.gguf.template import FileTensor, Template, must_be_wide
from bitfold.export.gguf.tokenizer import model_name, write_tokenizer
from bitfold.export.settings import activation_of, head_width, last_block
from bitfold.export.sources import EXPERT, Piece, Sources
from bitfold.files import write_text
from bitfold.models.chat import stop_tokens
from bitfold.models.graph import Model
from bitfold.models.hub import public_header

DRAFT = re.compile(r"(?:model\.)?mtp\.(?:layers\.(\d+)\.)?(.*)")
# The tensors of Qwen's draft layers that an ordinary block does not have.
DRAFT_NAMES = {
    "fc.weight": "nextn.eh_proj.weight",
    "pre_fc_norm_embedding.weight": "nextn.enorm.weight",
    "pre_fc_norm_hidden.weight": "nextn.hnorm.weight",
    "norm.weight": "nextn.shared_head_norm.weight",
}


def architecture_of(model: Model) -> Architecture:
    """Return the model's row of the table. Refuse one that llama.cpp would compute otherwise."""
    config = model.config.get_text_config()
    if not (architecture := ARCHITECTURES.get(config.model_type)):
        raise BitfoldError(f"bitfold's table of architectures lacks {config.model_type}")
    activation, usual = activation_of(config), architecture.activation
    for holds, reason in chain(
        [(activation != usual, f"llama.cpp would use {usual} in place of {activation}")],
        architecture.obstacles(config),
        rope_obstacles(config, architecture.rope_types),
    ):
        if holds:
            raise BitfoldError(reason)
    return architecture


def from_table(sources: Sources) -> Template:
    """Return the template without the keys that `add_metadata` adds."""
    architecture, config = architecture_of(sources.model), sources.model.config.get_text_config()
    name = gguf.MODEL_ARCH_NAMES[architecture.name]
    tensors = dict(_tensors(sources, architecture))
    blocks = len({block for tensor in tensors if (block := _split(tensor)[0])})
    inner = tensors.get("blk.0.ffn_down.weight")
    width, positions = head_width(config), config.max_position_embeddings
    # Within its window, sliding attention is the full attention that llama.cpp computes.
    window = None if architecture.slides else getattr(config, "sliding_window", None)
    keys = {
        "block_count": blocks,
        "nextn_predict_layers": blocks - config.num_hidden_layers or None,
        "context_length": min(window or positions, positions),
        "vocab_size": config.vocab_size,
        "embedding_length": config.hidden_size,
        "feed_forward_length": inner.shape[1]
        if inner
        else getattr(config, "intermediate_size", None),
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": last_block(config).num_key_value_heads,
        "attention.key_length": width,
        "attention.value_length": width,
        "attention.layer_norm_rms_epsilon": getattr(config, "rms_norm_eps", None)
        or config.norm_eps,
        **rope_keys(config),
        **architecture.keys(config),
    }
    return Template(
        name, typed(keys, name), tensors, {**rope_tensors(config)}, remarks=rope_remarks(config)
    )


def typed(keys: Keys, prefix: str) -> dict[str, GGUFValue]:
    """Give each value the type in which llama.cpp reads it."""
    kinds = {int: GGUFValueType.UINT32}
    return {
        f"{prefix}.{key}": GGUFValue(value, kinds.get(type(value), GGUFValueType.get_type(value)))
        for key, value in keys.items()
        if value is not None
    }


def _split(name: str) -> tuple[str, str]:
    """Split a tensor's name into that of its block, if it is in one, and its kind."""
    block = re.match(r"(blk\.\d+\.)?", name)
    assert block
    return block[0], name[block.end() :]


def _tensors(sources: Sources, architecture: Architecture) -> Iterator[tuple[str, FileTensor]]:
    config, pieces = sources.model.config.get_text_config(), dict[str, list[Piece]]()
    for name, piece in _named_pieces(sources, architecture):
        pieces.setdefault(name, []).append(piece)
    for name, listed in pieces.items():
        (block, kind), key = _split(name), listed[0].key
        rows, columns = sum(len(piece.rows) for piece in listed), sources.shape(key)[1]
        shape: tuple[int, ...] = (rows, columns) if columns > 1 else (rows,)
        if EXPERT.search(key) or "_exps.weight" in name:
            count = getattr(config, "num_local_experts", None) or config.num_experts
            shape = count, rows // count, *shape[1:]
        elif key in sources.carried and len(sources.stored(key).shape) == 2:  # It may be one row.
            shape = tuple(sources.stored(key).shape)
        for new, tensor in architecture.arrange(config, kind, FileTensor(shape, listed)).items():
            yield block + new, replace(tensor, wide=must_be_wide(new, tensor, sources))


def _named_pieces(sources: Sources, architecture: Architecture) -> Iterator[tuple[str, Piece]]:
    """Yield each run of rows with the name of its tensor, and experts in their order."""
    model, unknown = sources.model, []
    count = model.config.get_text_config().num_hidden_layers
    table = gguf.get_tensor_name_map(architecture.name, 1)
    for key, plain in sources.plain_names():
        named = architecture.named
        if key in sources.carried:
            if not (draft := architecture.drafts and DRAFT.fullmatch(plain)):
                continue
            plain = f"model.layers.{count + int(draft[1] or 0)}.{draft[2]}"
            named = {} if draft[1] else {draft[2]: (DRAFT_NAMES.get(draft[2], ""),)}
            if len(sources.stored(key).shape) == 3:
                yield from _fused_experts(sources, key, f"blk.{count + int(draft[1])}.")
                continue
        in_block = re.fullmatch(r"model\.layers\.(\d+)\.(.*)", plain)
        block, plain = (
            (f"blk.{in_block[1]}.", f"model.layers.0.{in_block[2]}") if in_block else ("", plain)
        )
        kinds = next((kinds for end, kinds in named.items() if plain.endswith(f".{end}")), None)
        kinds = kinds or (_split(table.get_name(plain, (".weight", ".bias")) or "")[1],)
        if not all(kinds):
            unknown.append(key)
        for kind, piece in zip(kinds, sources.shares(key, len(kinds)), strict=True):
            yield block + kind, piece
    if unknown:
        raise BitfoldError(f"GGUF has no name for {some(unknown)}")


def _fused_experts(sources: Sources, key: str, block: str) -> Iterator[tuple[str, Piece]]:
    """transformers does not load a draft layer, so its experts are as the source stores them."""
    kinds = ("gate", "up") if "gate_up" in key else ("down",)
    rows, height = range(sources.shape(key)[0]), sources.stored(key).shape[1] // len(kinds)
    for index, start in enumerate(rows[::height]):
        name = f"{block}ffn_{kinds[index % len(kinds)]}_exps.weight"
        yield name, Piece(key, rows[start : start + height])


def add_metadata(template: Template, final: Standalone) -> Template:
    """Add the keys that describe the model, and for a text model its tokenizer.

    The gguf package reads a model's folder, and goes by its name too.
    """
    writer, name = gguf.GGUFWriter(None, template.architecture), Path(final.ref.name).resolve().name
    shapes: dict[str, Any] = template.tensors | template.given
    for key, tensor in shapes.items():
        writer.add_tensor_info(key, tensor.shape, np.dtype(np.float32), 4 * math.prod(tensor.shape))
    counts, remarks = writer.get_total_parameter_count(), []
    is_projector = template.architecture == "clip"
    writer.add_type(gguf.GGUFType.MMPROJ if is_projector else gguf.GGUFType.MODEL)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, name)
        final.save_settings(folder)
        header = yaml.safe_dump(public_header(final.ref, final.source))
        write_text(folder / "README.md", f"---\n{header}---\n")
        metadata = gguf.Metadata.load(None, folder, None, counts[0])
        metadata.name = model_name(metadata.name or name, final.tokenizer)
        metadata.size_label = metadata.size_label or gguf.size_label(*counts)
        metadata.set_gguf_meta_model(writer)
        if not is_projector:
            stops = stop_tokens(final.model.generation_config, final.tokenizer)
            rows = final.model.config.get_text_config().vocab_size
            remarks = write_tokenizer(
                writer, final.tokenizer, folder, rows, final.ref.add_bos, stops
            )
    keys = writer.kv_data[0] | template.keys
    return replace(template, keys=keys, remarks=[*template.remarks, *remarks])
