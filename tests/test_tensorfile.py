"""Reading and writing safetensors a tensor at a time, against the library."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from bitfold.errors import BitfoldError
from bitfold.tensorfile import DTYPES, bytes_of, tensors_in, write_safetensors

SHAPES = st.lists(st.integers(1, 5), max_size=3)
NAMES = st.text("ab.0_é", min_size=1, max_size=6)
TYPES = st.sampled_from(list(DTYPES))


@given(st.dictionaries(NAMES, st.tuples(SHAPES, TYPES), min_size=1, max_size=8))
def test_the_file_has_the_librarys_bytes(tmp_path_factory, described):
    folder = tmp_path_factory.mktemp("files")
    tensors = {key: (9 * torch.rand(shape)).to(dtype) for key, (shape, dtype) in described.items()}
    write_safetensors(folder / "ours", tensors)
    save_file(tensors, folder / "theirs", {"format": "pt"})
    assert (folder / "ours").read_bytes() == (folder / "theirs").read_bytes()
    for key, stored in tensors_in(folder / "theirs").items():
        forms = [(stored.read(), tensors[key]), (stored.mapped(), tensors[key])]
        if len(stored.shape) == 2:
            last = torch.tensor([[len(tensors[key]) - 1]])
            forms += [
                (stored.slab(0).read(), tensors[key][0]),
                (stored.rows(last), tensors[key][None, -1:]),
            ]
        for ours, theirs in forms:
            assert (ours.shape, ours.dtype, bytes_of(ours)) == (
                theirs.shape,
                theirs.dtype,
                bytes_of(theirs),
            )


def test_a_file_that_changes_after_its_header_was_read_is_not_used(tmp_path):
    save_file({"a": torch.ones(9)}, tmp_path / "file")
    stored = tensors_in(tmp_path / "file")["a"]
    save_file({"a": torch.ones(2)}, tmp_path / "file")
    with pytest.raises(BitfoldError, match="changed during the run"):
        stored.read()
