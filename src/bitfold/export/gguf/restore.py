"""A model's weights from anyone's GGUF file of it: the way back through a template."""

from collections.abc import Container
from dataclasses import dataclass
from functools import partial
from itertools import dropwhile

import torch
from torch import Tensor

from bitfold.checkpoint.changes import Changes
from bitfold.export.gguf.architectures import ARCHITECTURES
from bitfold.export.gguf.read import GgufFile
from bitfold.export.gguf.template import CHANGES, FileTensor, Template
from bitfold.export.sources import Piece, Sources, as_indices
from bitfold.models.graph import is_tied, name_of
from bitfold.tensorfile import AnyTensor, Computed

HEAD = "output.weight"
Place = tuple[str, FileTensor, Piece, int]  # a tensor, a piece of it, and the rows above that


def as_in_file(template: Template, file: GgufFile, sources: Sources) -> dict[str, FileTensor]:
    """Return the template's tensors, changed where converters differ and llama.cpp takes both."""
    model = sources.model
    tensors = {name: t for name, t in template.tensors.items() if t.pieces[0].key in sources}
    for name in [name for name in tensors if name.endswith("ffn_down_exps.weight")]:
        gate, up, both = (name.replace("down", kind) for kind in ("gate", "up", "gate_up"))
        if both in file.tensors and gate in tensors:
            gates, ups = tensors.pop(gate), tensors.pop(up)
            experts, rows, columns = gates.shape
            pieces = [
                piece for pair in zip(gates.pieces, ups.pieces, strict=True) for piece in pair
            ]
            tensors[both] = FileTensor((experts, 2 * rows, columns), pieces)
        elif gate in file.tensors and both in tensors:
            (experts, rows, columns), pieces = tensors[both].shape, tensors.pop(both).pieces
            for start, half in enumerate((gate, up)):
                tensors[half] = FileTensor((experts, rows // 2, columns), pieces[start::2])
    if is_tied(model) and HEAD in file.tensors:
        key = f"{name_of(model, model.get_output_embeddings())}.weight"
        shape = tensors["token_embd.weight"].shape
        tensors[HEAD] = FileTensor(shape, [Piece(key, range(shape[0]))])
    tokens = len(file.get("tokenizer.ggml.tokens") or ())
    for name in {"token_embd.weight", HEAD} & tensors.keys():
        # Rows past the last token may be cut off. They keep the original's values.
        (rows, columns), key = tensors[name].shape, tensors[name].pieces[0].key
        if tokens < rows:
            tensors[name] = FileTensor((tokens, columns), [Piece(key, range(tokens))])
    return tensors


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """llama.cpp takes no notice of leading axes of 1, and llama-quantize drops them."""
    return tuple(dropwhile(lambda size: size == 1, shape))


def used_shapes(
    file: GgufFile, expected: Container[str], template: Template, sources: Sources
) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the file's tensors, but for those that no weight of the model is in."""
    row = ARCHITECTURES.get(sources.model.config.get_text_config().model_type)
    blocks, drafts = (
        file.get(f"{file.architecture}.{key}") or 0
        for key in ("block_count", "nextn_predict_layers")
    )
    starts = "rope_", *(f"blk.{index}." for index in range(blocks - drafts, blocks))

    def is_spare(name: str) -> bool:
        ends = row.spare if row else ()
        return name in template.given or name.startswith(starts) or name.endswith(ends)

    used = (name for name in file.tensors if name in expected or not is_spare(name))
    return {name: squeezed(file.shape(name)) for name in used}


@dataclass(frozen=True, eq=False)
class _Table(Computed):
    """A table of tokens, whose rows are decoded as they are looked up."""

    file: GgufFile | None = None
    name: str = ""

    def rows(self, indices: Tensor) -> Tensor:
        assert self.file
        (wanted, places), width = indices.unique(return_inverse=True), self.shape[1]
        rows = [self.file.values(self.name, row * width, width) for row in wanted.tolist()]
        return torch.stack(rows)[places]


def restored(file: GgufFile, tensors: dict[str, FileTensor], sources: Sources) -> Changes:
    """Return the changes that give the model the file's weights, which are decoded at each use."""
    places: dict[str, list[Place]] = {}
    for name, tensor in tensors.items():
        above = 0
        for piece in tensor.pieces:
            places.setdefault(piece.key, []).append((name, tensor, piece, above))
            above += len(piece.rows)
    model, floats = sources.model, dict[str, AnyTensor]()
    embeddings = f"{name_of(model, model.get_input_embeddings())}.weight"
    for key, listed in places.items():
        like = key if key in sources else embeddings  # The file has untied the head.
        shape, read = tuple(sources.stored(like).shape), partial(_read, file, listed, sources, like)
        name, tensor = listed[0][:2]
        is_table = "token_embd" in name and tensor.shape == shape and len(shape) == 2
        table = partial(_Table, file=file, name=name) if is_table else Computed
        floats[key] = table(shape, torch.float32, read)
    return Changes(floats=floats, untied=is_tied(model) and HEAD in tensors)


def _read(file: GgufFile, places: list[Place], sources: Sources, key: str) -> Tensor:
    rows, columns = sources.shape(key)
    is_whole = sum(len(piece.rows) for _, _, piece, _ in places) >= rows
    matrix = torch.empty(rows, columns) if is_whole else sources.read(key, range(rows)).float()
    for name, tensor, piece, above in places:
        for part in piece.parts(columns):
            start, count = above * columns, len(part.rows) * columns
            if tensor.transposed:
                values = file.whole(name).mT.flatten()[start : start + count]
            else:
                values = file.values(name, start, count)
            values = CHANGES[tensor.change][1](values.view(-1, columns))
            if tensor.columns is not None:
                values = values[:, tensor.columns.argsort()]
            matrix[as_indices(part.rows)], above = values, above + len(part.rows)
    stored = sources.stored(key).shape
    return matrix.T.contiguous() if key in sources.transposed else matrix.view(stored)
