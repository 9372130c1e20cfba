"""What resolve knows about a model. No torch import."""

from bitfold.config.jobs import StoredDtype
from bitfold.config.params import Strict


class Matrix(Strict):
    rows: int  # outputs
    columns: int  # inputs
    transposed: bool = False  # stored [in, out], as GPT-2's Conv1D is


class Layout(Strict):
    model_type: str
    seq2seq: bool
    max_positions: int | None
    weights: int  # a tied matrix counted once
    dtype: StoredDtype
    layers: dict[str, Matrix]  # the linear layers of the blocks
    uncovered: list[str]  # other matrices in the blocks, such as fused experts
    attention: list[str]  # modules that attend through transformers' AttentionInterface
    embeddings: str
    head: str
    vocabulary: Matrix
    tied: bool
    has_bos: bool
    adds_bos: bool
    gguf_obstacle: str | None = None  # why GGUF cannot hold this model, whatever its grids

    def matrix(self, name: str) -> Matrix:
        """Of a block's layer, the embeddings or the head."""
        return self.layers.get(name, self.vocabulary)
