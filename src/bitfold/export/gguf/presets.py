"""The types that llama-quantize's presets give each matrix, which say how large its files are.

The mixes are those of llama.cpp b9222 with an importance matrix, less its rules for one family.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from bitfold.config.layout import Layout, Target
from bitfold.formats.scheme import GGML_TYPES

# What it takes where blocks of 256 do not divide the rows. Any other type becomes 4.5 bits.
FOR_OTHER_ROWS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
# The file has these under one name.
SAME_AS = {"qkv": "value", "gate_up": "up"}


@dataclass(frozen=True)
class Place:
    block: int
    blocks: int
    queries_a_key: int


When = Callable[[Place], bool]


def _always(_: Place) -> bool:
    return True


def _first(count: int) -> When:
    return lambda place: place.block < count


def _first_part(parts: int) -> When:
    return lambda place: place.block < place.blocks // parts


def _shares_keys(place: Place) -> bool:
    return place.queries_a_key >= 4


def _inner(place: Place) -> bool:
    return place.blocks // 8 <= place.block < 7 * place.blocks // 8


def _outer_or_third(place: Place) -> bool:
    return not _inner(place) or (place.block - place.blocks // 8) % 3 == 2


@dataclass(frozen=True)
class Mix:
    usual: str
    # By role, the types that take the usual one's place. The first that applies counts.
    roles: Mapping[str, Mapping[str, When]] = field(default_factory=dict)
    head: str = "Q6_K"
    embeddings: str | None = None


def _two_bits(usual: str, wider: str) -> Mix:
    roles: dict[str, Mapping[str, When]] = {
        "value": {"Q4_K": _shares_keys, wider: _always},
        "down": {wider: _first_part(8)},
        "output": {wider: _always} if wider == "IQ3_S" else {},
    }
    return Mix(usual, roles, "Q5_K", wider)


def _all(kind: str, *roles: str) -> dict[str, Mapping[str, When]]:
    return {role: {kind: _always} for role in roles}


MIXES = {
    "IQ2_XXS": _two_bits("IQ2_XXS", "Q2_K"),
    "IQ2_XS": _two_bits("IQ2_XS", "Q2_K"),
    "IQ2_S": _two_bits("IQ2_XS", "IQ3_S"),
    "IQ2_M": _two_bits("IQ2_S", "IQ3_S"),
    "Q2_K_S": Mix("Q2_K", {"value": {"Q4_K": _shares_keys}, "down": {"Q4_K": _first_part(8)}}),
    "Q2_K": Mix(
        "Q2_K", _all("Q3_K", "down", "output") | {"value": {"Q4_K": _shares_keys, "Q3_K": _always}}
    ),
    "IQ3_XXS": Mix(
        "IQ3_XXS",
        _all("IQ2_S", "query", "key") | _all("IQ3_S", "output") | {"value": {"Q4_K": _shares_keys}},
        "Q5_K",
        "IQ3_S",
    ),
    "IQ3_XS": Mix(
        "IQ3_S",
        _all("IQ3_XXS", "query", "key")
        | {"value": {"Q4_K": _shares_keys}, "gate": {"IQ3_XXS": _inner}, "up": {"IQ3_XXS": _inner}},
    ),
    "IQ3_S": Mix("IQ3_S", {"value": {"Q4_K": _shares_keys}}),
    "IQ3_M": Mix("IQ3_S", _all("Q4_K", "value", "output") | {"down": {"Q4_K": _first_part(8)}}),
    "Q3_K_S": Mix("Q3_K"),
    "Q3_K_M": Mix(
        "Q3_K",
        {
            "value": {"Q5_K": _first(2), "Q4_K": _always},
            "down": {"Q5_K": _first_part(16), "Q4_K": _always},
            "output": {"Q4_K": _always},
        },
    ),
    "Q3_K_L": Mix("Q3_K", _all("Q5_K", "value", "down", "output")),
    **{kind: Mix(kind, {"value": {"Q5_K": _shares_keys}}) for kind in ("IQ4_XS", "IQ4_NL")},
    "Q4_K_S": Mix("Q4_K", {"value": {"Q5_K": _first(4)}, "down": {"Q5_K": _first_part(8)}}),
    "Q5_K_S": Mix("Q5_K"),
    **{
        f"{kind}_M": Mix(kind, {role: {"Q6_K": _outer_or_third} for role in ("value", "down")})
        for kind in ("Q4_K", "Q5_K")
    },
    **{f"Q{n}_0": Mix(f"Q{n}_0", {"down": {f"Q{n}_1": _first_part(8)}}) for n in (4, 5)},
    **{kind: Mix(kind) for kind in ("Q4_1", "Q5_1", "Q6_K")},
    "Q8_0": Mix("Q8_0", head="Q8_0"),
}


def preset_types(
    preset: str, layout: Layout, tied: bool, widest_blocks: Mapping[str, int]
) -> dict[str, str]:
    mix, blocks = MIXES[preset], [block for group in layout.block_groups for block in group]
    places = {block: index for index, block in enumerate(blocks)}
    rows = {target.role: target.rows for target in layout.layers.values() if target.block in places}
    queries = rows.get("output") and next(
        t.columns for t in layout.layers.values() if t.role == "output" and t.block in places
    )
    keys = rows.get("key") or (rows.get("qkv", 0) - (queries or 0)) // 2

    def usual(target: Target) -> str:
        if target.name == (layout.embeddings if tied else layout.head).name:
            return mix.head
        if target.role == "embedding":
            return mix.embeddings or mix.usual
        place = Place(
            places.get(target.block or "", 0), len(blocks), (queries or 0) // max(keys, 1)
        )
        others = mix.roles.get(SAME_AS.get(target.role, target.role), {})
        return next((kind for kind, when in others.items() if when(place)), mix.usual)

    def fitting(target: Target) -> str:
        kind, width = usual(target), widest_blocks.get(target.name, target.columns)
        if width % GGML_TYPES[kind].block == 0:
            return kind
        return FOR_OTHER_ROWS.get(kind, "IQ4_NL") if target.role != "head" else "Q8_0"

    types = {name: t.source_type or fitting(t) for name, t in layout.targets.items()}
    if tied and layout.embeddings.columns % GGML_TYPES[mix.head].block:
        types[layout.embeddings.name] = "Q8_0"
    return types
