"""The safetensors writer that takes a tensor at a time, against the library's own."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from bitfold.export.streaming import DTYPES, write_safetensors

SHAPES = st.lists(st.integers(1, 5), max_size=3)
NAMES = st.text("ab.0_é", min_size=1, max_size=6)
TYPES = st.sampled_from(list(DTYPES))


@given(st.dictionaries(NAMES, st.tuples(SHAPES, TYPES), min_size=1, max_size=8))
def test_the_file_has_the_librarys_bytes(tmp_path_factory, described):
    folder = tmp_path_factory.mktemp("files")
    tensors = {key: (9 * torch.rand(shape)).to(dtype) for key, (shape, dtype) in described.items()}
    write_safetensors(folder / "ours", iter(tensors.items()))
    save_file(tensors, folder / "theirs", {"format": "pt"})
    assert (folder / "ours").read_bytes() == (folder / "theirs").read_bytes()
