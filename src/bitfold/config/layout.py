"""What is known of a model without loading it: its matrices, and what each is for."""

from collections.abc import Iterable
from functools import cached_property
from typing import Literal

from bitfold.config.strict import Strict

StoredDtype = Literal["float32", "float16", "bfloat16"]
Role = Literal[
    "query", "key", "value", "qkv", "output",
    "gate", "up", "gate_up", "down", "router",
    "embedding", "head", "other",
]  # fmt: skip


class Target(Strict):
    """A matrix to quantize. models/describe.py finds them, and nothing else reads a name's role."""

    name: str  # of its module
    parameter: str
    expert: int | None = None  # its index among the experts of its block
    stacked_in: str | None = None  # transformers' parameter for this matrix of all of those
    rows: int  # outputs
    columns: int  # inputs
    transposed: bool = False  # stored [in, out], as GPT-2's Conv1D is
    role: Role
    source_type: str | None = None  # the named type that the source has it in, which is exact
    block: str | None = None  # the module name of the block that it is in
    shares_input: list[str] = []  # all that are called on its input, itself included, in order
    fused_with: list[str] = []  # those of them that a server multiplies as one matrix

    @property
    def size(self) -> int:
        return self.rows * self.columns


class Storage(Strict):
    """What one export asks of a model's tensors, whatever their schemes."""

    obstacle: str | None = None  # why it cannot hold the model in any form
    # By layer: a number that the blocks of its type must divide. 0: it stays in float.
    widest_blocks: dict[str, int] = {}
    notes: list[str] = []  # that tell the user so
    merged: list[list[str]] = []  # layers that share a tensor of the file
    # The number of values that a key gives to each tensor, unless it is all of them to one.
    parts: dict[str, list[int]] = {}
    wide: list[str] = []  # the keys that it stores in float32
    fixed: list[str] = []  # the keys whose values must not change


class Layout(Strict):
    model_type: str
    seq2seq: bool
    max_positions: int | None
    weights: int  # a tied matrix counted once
    dtype: StoredDtype
    wide: list[str]  # float tensors that are never rounded to `dtype`
    carried: dict[str, tuple[list[int], int]] = {}  # shape and bytes a value; see models/audit.py
    huge: list[str] = []  # targets with a weight past float16's range
    layers: dict[str, Target]  # the linear layers of the blocks
    uncovered: list[Target]  # other matrices in the blocks, such as routers and convolutions
    others: dict[str, int]  # the weights of every parameter that is no target's
    idle_blocks: list[str]  # that text never reaches, such as a vision tower's
    # The other blocks, in order. Blocks that share a state form a group; any other is alone.
    block_groups: list[list[str]]
    attention: list[str]  # modules that attend through transformers' AttentionInterface
    embeddings: Target
    head: Target
    tables: list[Target] = []  # further embeddings of the tokens, such as Gemma 4's for each block
    tied: bool
    has_bos: bool
    adds_bos: bool
    chats: bool = False  # whether a chat template marks the end of an answer
    thinks: bool = False  # whether it has a place for reasoning
    chosen_experts: float = 1.0  # the share of a block's experts that a token goes to
    own_linear: bool = False  # whether the family has a class of its own for linear layers
    packs_experts: bool = False  # whether transformers reads them from compressed-tensors
    has_adapter: bool = False  # whether the source is a peft adapter, merged into its base
    storage: dict[str, Storage] = {}  # by export

    @cached_property
    def targets(self) -> dict[str, Target]:
        """Every matrix that can be quantized."""
        return self.layers | {
            target.name: target for target in (self.embeddings, self.head, *self.tables)
        }

    def outside(self, tied: bool) -> list[Target]:
        """Return the matrices outside the blocks. Training may untie them."""
        return [self.embeddings] if tied else [self.embeddings, self.head]

    @cached_property
    def experts(self) -> dict[str, Target]:
        return {name: target for name, target in self.layers.items() if target.expert is not None}

    @cached_property
    def routers(self) -> list[Target]:
        return [t for t in (*self.layers.values(), *self.uncovered) if t.role == "router"]

    def activations(self, layers: Iterable[Target]) -> float:
        """Count the inputs and outputs that a token passes. It goes to only some of the experts."""
        return sum(
            (t.rows + t.columns) * (1 if t.expert is None else self.chosen_experts) for t in layers
        )

    @property
    def active_weights(self) -> float:
        """The weights that a token is multiplied by."""
        reached = (t for t in self.layers.values() if t.block not in self.idle_blocks)
        sizes = (t.size * (1 if t.expert is None else self.chosen_experts) for t in reached)
        return sum(sizes) + self.head.size

    @property
    def drift_obstacle(self) -> str | None:
        """The kind of model that this is, if drift cannot be corrected in it."""
        if self.experts:
            return "with experts, since rounding sends its tokens to other ones"
        return (
            "whose blocks share a state" if any(group[1:] for group in self.block_groups) else None
        )

    @property
    def unpacks_on_load(self) -> bool:
        """transformers cannot keep T5's, GPT-2's or Falcon's layers packed, but unpacks them."""
        return self.seq2seq or self.own_linear


class Outline(Strict):
    """A model as one export will store it, for a budget in bytes."""

    shapes: dict[str, list[int]]  # of every tensor that an export holds
    header_bytes: int  # of the part of the file that is the same for any schemes
    # For a runtime's memory: the file's numeric keys, and which blocks attend within a window.
    keys: dict[str, int | list[int]] = {}
    slides: list[bool] = []


def input_groups(targets: dict[str, Target]) -> list[list[str]]:
    """Return the targets' names, with those that share an input together."""
    groups = (
        tuple(name for name in target.shares_input or [target.name] if name in targets)
        for target in targets.values()
    )
    return list(map(list, dict.fromkeys(groups)))
