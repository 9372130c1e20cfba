"""Sampling many rows at once, each from a script of what the model is told.

All rows advance by one token a step. A row is fed its prompt a token at a time while others
already answer, and is fed its next prompt when its answer ends. So no row is padded or idle.
"""

from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import GenerationConfig
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer

from bitfold.console import progress
from bitfold.layers.product import affine
from bitfold.models.graph import Model, device_of
from bitfold.models.head import draw_tokens

# Without cuDNN's, which is planned anew for each length.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def tokens_at_once(config: Any, cache_bytes: float, in_16_bits: bool) -> int:
    """Return the tokens whose keys and values take `cache_bytes`.

    They are `in_16_bits` under autocast, but only in the layers that `sample` makes room for.
    """
    text, size = config.get_text_config(), 0
    layers = DynamicCache(config=config).layers if in_16_bits else []
    for index in range(text.num_hidden_layers):
        block = text.per_layer_config[index]
        heads = getattr(block, "num_attention_heads", 1)
        width = getattr(block, "head_dim", None) or block.hidden_size // heads
        itemsize = 2 if index < len(layers) and type(layers[index]) is DynamicLayer else 4
        size += 2 * itemsize * width * (getattr(block, "num_key_value_heads", None) or heads)
    return int(cache_bytes / size)


@dataclass(frozen=True)
class Script:
    """One row. The model answers each prompt in turn, and the row ends after the last answer."""

    prompts: list[list[int]]
    seed: int
    temperature: float = 1.0
    longest_answer: int | None = None  # in tokens
    closing: list[int] = field(default_factory=list)  # is fed to end an answer that is cut


@dataclass
class Sample:
    tokens: list[int] = field(default_factory=list)
    drawn: list[bool] = field(default_factory=list)  # whether the model chose each token
    ended: bool = False  # whether its last token is one with which the model ended an answer


def sample(
    model: Model, scripts: Sequence[Script], length: int, stops: Collection[int], vocabulary: int
) -> list[Sample]:
    """Return a row of at most `length` tokens for each script. An answer ends at any of `stops`."""
    device, shortest = device_of(model), min(len(script.prompts[0]) for script in scripts)
    samples = [Sample(s.prompts[0][:shortest], [False] * shortest) for s in scripts]
    if shortest >= length:
        return [Sample(row.tokens[:length], row.drawn[:length]) for row in samples]
    players = [_play(script, shortest, stops) for script in scripts]
    upcoming: list[Any] = [next(player) for player in players]  # a token, DRAW or OVER
    draws = [torch.rand(length, generator=torch.Generator().manual_seed(s.seed)) for s in scripts]
    steps = iter(progress(torch.stack(draws).T[shortest:], "Sampling", "token"))
    temperatures = torch.tensor([[script.temperature] for script in scripts], device=device)

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        probabilities = (logits[:, :vocabulary] / temperatures).softmax(-1)
        tokens = draw_tokens(probabilities, next(steps)).tolist()
        for index, (row, wanted) in enumerate(zip(samples, upcoming, strict=True)):
            if wanted is OVER:
                continue
            tokens[index] = tokens[index] if wanted is DRAW else wanted
            row.tokens.append(tokens[index])
            row.drawn.append(wanted is DRAW)
            row.ended = wanted is DRAW and tokens[index] in stops
            upcoming[index] = players[index].send(tokens[index])
        return logits.zero_().scatter_(1, torch.tensor(tokens, device=device)[:, None], 1.0)

    def are_over(*_: Any, **__: Any) -> Tensor:
        return torch.full((len(scripts),), all(w is OVER for w in upcoming), device=device)

    def reserve(_: Any, __: Any, output: Any) -> None:
        for cache in (value for value in output.values() if isinstance(value, Cache)):
            cache.layers = [
                _Reserved(layer, length) if _grows(layer) else layer for layer in cache.layers
            ]

    # The model's own settings would add penalties, and stop at its end token.
    stated = model.generation_config
    model.generation_config = GenerationConfig(max_new_tokens=length - shortest, use_cache=True)
    start = torch.tensor([row.tokens for row in samples], device=device)
    try:
        with model.register_forward_hook(reserve), _faster_head(model), sdpa_kernel(ATTENTION):
            model.generate(
                start,
                attention_mask=torch.ones_like(start),
                logits_processor=[choose],
                stopping_criteria=[are_over],
            )
    finally:
        model.generation_config = stated
    return samples


@contextmanager
def _faster_head(model: Model) -> Iterator[None]:
    """The head is a large part of a small model, and `affine` is faster on some CPUs."""
    head = model.get_output_embeddings()
    with ExitStack() as undo:
        if type(head) is torch.nn.Linear and "forward" not in vars(head):
            head.forward = partial(affine, weight=head.weight, bias=head.bias)  # type: ignore[method-assign]
            undo.callback(delattr, head, "forward")
        yield


DRAW, OVER = object(), object()


def _play(script: Script, fed: int, stops: Collection[int]) -> Generator[object, int, None]:
    """Yield each token to feed, or DRAW where the model speaks. The row's token is sent back."""
    is_cut = False
    for prompt in script.prompts:
        for token in (script.closing if is_cut else []) + prompt[fed:]:  # noqa: UP028
            yield token
        fed, said, is_cut = 0, 0, False
        while not is_cut and (yield DRAW) not in stops:
            said += 1
            is_cut = said == script.longest_answer
    yield OVER


def _grows(layer: Any) -> bool:
    return type(layer) is DynamicLayer and layer.get_seq_length() > 0


class _Reserved(DynamicLayer):
    """A layer of the KV cache with room for whole rows. The stock one copies itself each step."""

    def __init__(self, layer: Any, length: int) -> None:
        super().__init__()
        self.device, self.is_initialized = layer.keys.device, True
        dtype = torch.bfloat16 if torch.is_autocast_enabled(self.device.type) else None
        self._room = [
            states.new_empty(*states.shape[:2], length, states.shape[3], dtype=dtype)
            for states in (layer.keys, layer.values)
        ]
        self.keys, self.values = (room[:, :, :0] for room in self._room)
        self.update(layer.keys, layer.values)

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + keys.shape[2]
        for room, states in zip(self._room, (keys, values), strict=True):
            room[:, :, start:end] = states
        self.keys, self.values = (room[:, :, :end] for room in self._room)
        return self.keys, self.values
