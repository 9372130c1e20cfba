"""A template from a float GGUF file of the same model, whose rows are found by their content.

That shows every renaming, split, stacking and permutation, with no code for the architecture.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import gguf
import torch
from torch import Tensor

from bitfold.errors import BitfoldError, some
from bitfold.export.gguf.read import DTYPES, GgufFile
from bitfold.export.gguf.template import CHANGES, Change, FileTensor, Template, must_be_wide
from bitfold.export.sources import VALUES_AT_ONCE, Piece, Rows, Sources, as_indices, text_prefix
from bitfold.models.graph import name_of
from bitfold.tensorfile import Computed

# Keys that describe the float file, and not the model.
OF_THE_FILE = re.compile(r"split\..*|general\.(file_type|quantization_version|alignment)")
ODD = 0x2545F4914F6CDD1D  # Multiplying by it spreads the bits of an integer.
MOST_LEFT_OVER = 0.3  # of the weights. A file that explains fewer is of another model.

Hash = Callable[[Tensor], Tensor]


def from_file(path: Path, sources: Sources) -> Template:
    file = GgufFile(path)
    if (kind := file.get("general.type")) not in (None, "model"):
        raise BitfoldError(f"it holds no model, but is of the type {kind}")
    if packed := sorted({file.kind(name) for name in file.tensors} - DTYPES.keys()):
        raise BitfoldError(
            f"it is already quantized, to {some(packed)}. It must be in F32, F16 or BF16"
        )
    search = _Search(file, sources)
    found = {name: search.matrix(name) for name in file.tensors}
    for name in [name for name, tensor in found.items() if not tensor]:
        found[name] = search.vector(name, found.get(name.removesuffix("bias") + "weight"))
    copied = [name for name, tensor in found.items() if not tensor]
    # A converter that writes 16 bits has its reasons for each matrix in 32.
    is_narrow = any(file.kind(name) != "F32" for name in file.tensors)

    def with_type(name: str, tensor: FileTensor) -> FileTensor:
        stays = is_narrow and file.kind(name) == "F32"
        return replace(tensor, wide=stays or must_be_wide(name, tensor, sources))

    return Template(
        file.architecture,
        keys=_keys(file),
        tensors={name: with_type(name, tensor) for name, tensor in found.items() if tensor},
        given={
            name: Computed(file.shape(name), search.dtype(name), partial(search.stored, name))
            for name in copied
        },
        fixed=search.left_over(copied),
    )


def _keys(file: GgufFile) -> dict[str, gguf.GGUFValue]:
    keys = {key: value for key, value in file.keys().items() if not OF_THE_FILE.fullmatch(key)}
    blocks, drafts = (f"{file.architecture}.{k}" for k in ("block_count", "nextn_predict_layers"))
    # A config may count draft layers that the weights lack, and llama.cpp would look for them.
    if file.get(drafts) and not any(f"blk.{file.get(blocks) - 1}." in n for n in file.tensors):
        keys[blocks].value -= keys.pop(drafts).value
    return keys


def _block_of(name: str) -> str:
    return "".join(re.findall(r"\.(\d+)\.", f".{name}")[:1])


def _bits(values: Tensor) -> Tensor:
    return values.contiguous().view(torch.int32 if values.itemsize == 4 else torch.int16).long()


def _in_order(rows: Tensor) -> Tensor:
    """Hash each row."""
    factors = torch.empty(rows.shape[1], dtype=torch.int64)
    factors.random_(generator=torch.Generator().manual_seed(0))
    return _bits(rows).mul_(factors | 1).sum(1)


def _in_any_order(rows: Tensor) -> Tensor:
    """Hash each row, so that the order of its columns does not matter."""
    spread = _bits(rows).mul_(ODD)
    return spread.bitwise_xor_(spread >> 29).mul_(ODD).sum(1)


def _numbered(hashes: Tensor) -> Tensor:
    """Make equal hashes differ, by how many equal ones come before each."""
    ordered, order = hashes.sort(stable=True)
    earlier = torch.arange(len(hashes)) - torch.searchsorted(ordered, ordered)
    return hashes.index_add(0, order, earlier * ODD)


def _places(wanted: Tensor, among: Tensor) -> Tensor | None:
    """Return where each hash is `among` the others, if all are. Equal ones keep their order."""
    if not len(among):
        return None
    (ordered, order), wanted = _numbered(among).sort(), _numbered(wanted)
    places = torch.searchsorted(ordered, wanted).clamp_(max=len(among) - 1)
    return order[places] if ordered[places].equal(wanted) else None


def _as_run(rows: Tensor) -> Rows:
    return range(int(rows[0]), int(rows[-1]) + 1) if (rows.diff() == 1).all() else rows.clone()


class _Search:
    """Looks for a file's tensors among the model's, as the file's types would round those."""

    def __init__(self, file: GgufFile, sources: Sources) -> None:
        self._file, self._sources = file, sources
        self._unused = {key: torch.ones(sources.shape(key)[0], dtype=torch.bool) for key in sources}
        self._by_block: dict[str, list[str]] = {}
        for key in self._unused:
            self._by_block.setdefault(_block_of(key), []).append(key)
        self._hashes, self._name = cache(self._hash_rows), cache(self._usual_name)
        kinds = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
        # The architecture may be newer than the gguf package.
        kind = kinds.get(file.architecture, gguf.MODEL_ARCH.LLAMA)
        self._names = gguf.get_tensor_name_map(kind, len(self._by_block))
        self._prefix = text_prefix(sources.model)

    def dtype(self, name: str) -> torch.dtype:
        return DTYPES[self._file.kind(name)]

    def stored(self, name: str) -> Tensor:
        return self._file.whole(name).to(self.dtype(name))

    def _usual_name(self, key: str) -> str | None:
        """Return the gguf package's name for a key. Only a name can tell equal values apart."""
        keys = key, key.replace(self._prefix, "model.", 1)
        names = (self._names.get_name(key, (".weight", ".bias")) for key in keys)
        return next(filter(None, names), None)

    def _whole(self, key: str) -> FileTensor:
        shape = self._sources.shape(key)
        return FileTensor(shape, [Piece(key, range(shape[0]))])

    def _hash_rows(self, key: str, dtype: torch.dtype, hash_rows: Hash) -> Tensor:
        parts = self._whole(key).values(self._sources)
        return torch.cat([hash_rows(part.to(dtype)) for part in parts])

    def _candidates(self, name: str) -> Iterator[list[str]]:
        """Yield the keys of the block with the tensor's number, and then all that are left."""
        near = self._by_block.get(_block_of(name), [])
        yield near
        yield [key for key, unused in self._unused.items() if key not in near and unused.any()]

    def _use(self, tensor: FileTensor) -> FileTensor:
        for piece in tensor.pieces:
            self._unused[piece.key][as_indices(piece.rows)] = False
        return tensor

    def matrix(self, name: str) -> FileTensor | None:
        """Look for a tensor's rows: as they are, with their columns moved, or transposed."""
        shape, dtype = self._file.shape(name), self.dtype(name)
        axes = [size for size in shape if size != 1]
        if len(shape) < 2 or not axes:
            return None
        columns, total = axes[-1], math.prod(shape)
        step = max(1, VALUES_AT_ONCE // columns) * columns

        @cache
        def hashes(hash_rows: Hash) -> Tensor:
            runs = ((start, min(step, total - start)) for start in range(0, total, step))
            parts = (self._file.values(name, *run).view(-1, columns) for run in runs)
            return torch.cat([hash_rows(part.to(dtype)) for part in parts])

        for keys in self._candidates(name):
            find = partial(self._pieces, name, keys)
            if pieces := find(columns, hashes, _in_order):
                return self._use(FileTensor(shape, pieces))
            if pieces := find(columns, hashes, _in_any_order):
                ours = torch.cat(list(FileTensor(shape, pieces).values(self._sources))).to(dtype)
                theirs = self.stored(name).view(-1, columns)
                if (order := _places(_in_order(theirs.T), _in_order(ours.T))) is not None:
                    return self._use(FileTensor(shape, pieces, columns=order))
            if pieces := find(shape[-2], partial(self._transposed, name), _in_order):
                return self._use(FileTensor(shape, pieces, transposed=True))
        return None

    def _transposed(self, name: str, hash_rows: Hash) -> Tensor:
        return hash_rows(self.stored(name).mT.flatten(0, -2))

    def _pieces(
        self, name: str, keys: list[str], columns: int, of_file: Callable[[Hash], Tensor], by: Hash
    ) -> list[Piece] | None:
        keys = [key for key in keys if self._sources.shape(key)[1] == columns > 1]
        if not keys:
            return None
        wanted, hashes = of_file(by), [self._hashes(key, self.dtype(name), by) for key in keys]
        sizes, among = torch.tensor(list(map(len, hashes))), torch.cat(hashes)
        unused = torch.cat([self._unused[k] for k in keys])
        owners = torch.arange(len(keys)).repeat_interleave(sizes)
        rows = torch.arange(len(among)) - (sizes.cumsum(0) - sizes)[owners]
        # Of equal rows, take one that is unused, from the matrix that gives the largest share.
        shares = owners.bincount(torch.isin(among, wanted).double()) / sizes
        named = torch.tensor([self._name(key) == name for key in keys])
        order = (4 * unused + (2 * named + shares)[owners]).argsort(descending=True, stable=True)
        if (places := _places(wanted, among[order])) is None:
            return None
        places = order[places]
        runs, counts = owners[places].unique_consecutive(return_counts=True)
        parts = rows[places].split(counts.tolist())
        return [
            Piece(keys[run], _as_run(part)) for run, part in zip(runs.tolist(), parts, strict=True)
        ]

    def vector(self, name: str, weight: FileTensor | None) -> FileTensor | None:
        """Look for a whole tensor of the model, or for the biases of the rows in `weight`."""
        shape = self._file.shape(name)
        if weight and name.endswith(".bias"):
            pieces = [replace(p, key=p.key.removesuffix("weight") + "bias") for p in weight.pieces]
            tensor = FileTensor(shape, pieces)
            if all(piece.key in self._unused for piece in pieces) and self._holds(name, tensor):
                return self._use(tensor)
        for keys in self._candidates(name):
            tried = (
                replace(self._whole(key), shape=shape, change=change)
                for key in keys
                if self._sources.shape(key) == (math.prod(shape), 1) or self._is_row(key, shape)
                for change in CHANGES
            )
            if equal := [tensor for tensor in tried if self._holds(name, tensor)]:
                named = [tensor for tensor in equal if self._name(tensor.pieces[0].key) == name]
                return self._use((named or equal)[0]) if named or len(equal) == 1 else None
        return None

    def _is_row(self, key: str, shape: tuple[int, ...]) -> bool:
        return self._sources.shape(key) == (1, math.prod(shape))

    def _holds(self, name: str, tensor: FileTensor) -> bool:
        ours = torch.cat([part.flatten().float() for part in tensor.values(self._sources)])
        ours, theirs = ours.to(self.dtype(name)), self.stored(name).flatten()
        # Two machines may differ in the last bit of exp.
        tolerance = 1e-6 if tensor.change == "-exp(w)" else 0
        return len(ours) == len(theirs) and ours.allclose(theirs, tolerance, 0)

    def left_over(self, copied: list[str]) -> list[str]:
        """Return the keys that reach the file only through the `copied` tensors.

        Refuse a file in which those do not come from the model either.
        """
        sources, model = self._sources, self._sources.model
        outer = model.get_input_embeddings(), model.get_output_embeddings()
        tables, left = [f"{name_of(model, layer)}.weight" for layer in outer], {}
        for key, unused in self._unused.items():
            # Converters cut off the rows that are past the last token.
            is_cut = key in tables and not unused[0] and unused[int(unused.int().argmax()) :].all()
            if unused.any() and not is_cut and key not in sources.carried:
                left[key] = unused.nonzero()[:, 0]
        count = sum(len(rows) * sources.shape(key)[1] for key, rows in left.items())
        total = sum(math.prod(sources.shape(key)) for key in self._unused)
        absent: Iterable[str] = left
        if count <= MOST_LEFT_OVER * total or left.keys() <= {*tables}:
            absent = [key for key in left if not self._comes_through(key, left[key], copied)]
        if absent:
            raise BitfoldError(
                f"it lacks the model's values of {some(absent)}. It is a file of another model, "
                "or its converter changed these in a way that bitfold cannot follow"
            )
        return list(left)

    def _comes_through(self, key: str, rows: Tensor, copied: list[str]) -> bool:
        """Return whether copied tensors hold these rows' values in some order, or rescaled."""
        ours = self._sources.read(key, rows).flatten().float()
        near = [name for name in copied if _block_of(name) == _block_of(key)]
        for dtype in {self.dtype(name) for name in near}:
            theirs = [self.stored(name).flatten() for name in near if self.dtype(name) == dtype]
            if any(_is_rescaled(ours, values) for values in theirs):
                return True
            if any(_is_among(ours, torch.cat(theirs), change) for change in CHANGES):
                return True
        return False


def _is_among(ours: Tensor, theirs: Tensor, change: Change) -> bool:
    ours = CHANGES[change][0](ours).to(theirs.dtype)
    if change == "-exp(w)":  # whose last bit may differ
        ours, theirs = ours.bfloat16(), theirs.bfloat16()
    return _places(_in_any_order(ours[:, None]), _in_any_order(theirs[:, None])) is not None


def _is_rescaled(ours: Tensor, theirs: Tensor) -> bool:
    """Return whether one factor and one offset give all of `theirs`, but for their rounding."""
    if len(ours) != len(theirs) or len(ours) < 3:
        return False
    rounding, theirs = max(torch.finfo(theirs.dtype).eps, 1e-5), theirs.float()
    centred = ours - ours.mean()
    factor = (centred * theirs).sum() / centred.square().sum().clamp(min=1e-30)
    offset = theirs.mean() - factor * ours.mean()
    is_changed = abs(factor - 1) > 0.01 or abs(offset) > 0.01
    tolerance = rounding * float(theirs.abs().mean()) / 4
    return bool(is_changed) and (factor * ours + offset).allclose(theirs, rounding, tolerance)
