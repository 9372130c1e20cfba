"""What runtimes ask of a text model's config, which each family states in its own way."""

from typing import Any


def activation_of(config: Any) -> str:
    return str(getattr(config, "hidden_activation", None) or getattr(config, "hidden_act", "silu"))


def period(layer_types: list[str]) -> int | None:
    """Return n if every n-th block has full attention, and no other."""
    full = [kind == "full_attention" for kind in layer_types]
    every = [*full, True].index(True) + 1
    return every if full == [(i + 1) % every == 0 for i in range(len(full))] else None


def last_block(config: Any) -> Any:
    """Return the last block's config. Where blocks differ, as in Gemma 4, it has full attention."""
    return config.per_layer_config[config.num_hidden_layers - 1]


def head_width(config: Any) -> int:
    stated = getattr(last_block(config), "head_dim", None)
    return int(stated or config.hidden_size // config.num_attention_heads)


def rope_parameters(config: Any) -> dict[str, Any]:
    """Return the RoPE settings. Gemma has a set per kind of attention: take full attention's."""
    return dict(config.rope_parameters.get("full_attention", config.rope_parameters))
