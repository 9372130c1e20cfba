"""Refusing a run that cannot fit this machine, with the parameters that would make it fit."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from bitfold.config.layout import Layout
from bitfold.config.params import FILE_SIZE_KEYS, FLOAT_BITS, Params
from bitfold.config.reading import overlay
from bitfold.config.solver import Schemes
from bitfold.devices import Hardware
from bitfold.plan.memory import Estimate
from bitfold.plan.text import wanted_tokens

GB = 1e9
FEWEST_TOKENS = 8192  # to which the default calibration shrinks, on a machine that is short of room
SMALL_DISK = 16 * GB  # which a run may take whatever its source
MOST_READ_AGAIN = 1e13  # bytes of weights, which take about an hour
Settings = dict[str, Any]


@dataclass(frozen=True)
class Room:
    memory: float
    hardware: Hardware
    disk: float
    one_process: bool  # for all stages, which keeps a copy of the opened model


def _amounts(
    params: Params, layout: Layout, schemes: Schemes, room: Room
) -> Iterator[tuple[str, str, float, float]]:
    """Yield who needs what, how much, and how much there is."""
    needs = Estimate(params, layout, schemes, room.hardware)
    for stage, need in needs.stages().items():
        yield stage, "memory", needs.host(stage, need, room.one_process), room.memory
        if room.hardware.gpu_bytes:
            yield stage, "GPU memory", need.device, room.hardware.gpu_bytes
    yield "the run", "disk", needs.disk(cached=not room.one_process), room.disk


def _savings(params: Params) -> Iterator[Settings]:
    """Yield settings that need less, from those that leave the result alone to the rest."""
    train = params.train
    yield {"train": {"gradient_checkpointing": True}}
    if train.processes == 1 and not train.accelerate_config:
        yield {"train": {"batch_size": 1, "grad_accum": train.batch_size * train.grad_accum}}
        yield {"train": {"offload_optimizer": True}}
    yield {"train": {"teacher": "live"}}
    yield {"export": {"formats": ["compressed-tensors"]}}
    yield {"train": {"rule": "plain"}}
    for section, key in (("calibrate", "init"), ("ptq", "method")):
        if getattr(getattr(params, section), key) == "guided":
            yield {section: {key: "gptq"}}
    yield {"quant": dict.fromkeys(("target_bits", *FILE_SIZE_KEYS))}
    yield {"data": {"seq_len": params.data.seq_len and min(params.data.seq_len, 256)}}
    if params.calibrate.samples == "auto":
        yield {
            "calibrate": {"tokens": min(params.calibrate.tokens or FEWEST_TOKENS, FEWEST_TOKENS)}
        }
    else:
        yield {"calibrate": {"samples": min(params.calibrate.samples, 32)}}
    if not train.traits.rounds and not train.accelerate_config:
        yield {"train": {"method": "qlora"}}
    if params.quant.bits != FLOAT_BITS:
        yield {"train": {"method": "lr_qat", "also": None}}
    yield {"train": {"method": "none", "also": None}}
    yield {"ptq": {"method": "rtn"}}


def _advice(params: Params, layout: Layout, schemes: Schemes, room: Room) -> str:
    def excess(changes: list[Settings]) -> float:
        values = params.model_dump()
        for change in changes:
            overlay(values, change)
        amounts = _amounts(Params.model_validate(values), layout, schemes, room)
        return sum(max(0.0, needed - there) for *_, needed, there in amounts)

    chosen: list[Settings] = []
    for change in _savings(params):
        chosen.append(change)
        if not excess(chosen):
            break
    else:
        return "No setting makes this model fit."
    for change in reversed(list(chosen)):
        if not excess(rest := [other for other in chosen if other is not change]):
            chosen = rest
    settings = (
        f"{section}.{key}: {json.dumps(value)}".replace('"', "")
        for change in chosen
        for section, values in change.items()
        for key, value in values.items()
        if value != getattr(getattr(params, section), key)
    )
    return f"It would fit with {', '.join(settings)}."


def shortage(params: Params, layout: Layout, schemes: Schemes, room: Room) -> str | None:
    """Say what the machine lacks for a run, and what would fit."""
    short = [
        f"{who} needs about {needed / GB:.3g} GB of {what}, and there are {there / GB:.3g}."
        for who, what, needed, there in _amounts(params, layout, schemes, room)
        if needed > there
    ]
    overrule = "To overrule this estimate, say what there is under `resources`."
    return (
        "\n  ".join([*short, _advice(params, layout, schemes, room), overrule]) if short else None
    )


def with_fitting_tokens(params: Params, layout: Layout, schemes: Schemes, room: Room) -> Params:
    """Settle `calibrate.tokens: null`. It goes down in halves until this machine has room.

    On a GPU it also does if that keeps the disk within three times the source, or if the model
    would take hours to write the text because it does not fit. Those stop at a CPU's amount.
    """
    if params.calibrate.samples != "auto" or params.calibrate.tokens:
        return params
    on_gpu = room.hardware.traits.is_gpu

    def with_tokens(tokens: int) -> Params:
        calibrate = params.calibrate.model_copy(update={"tokens": tokens})
        return params.model_copy(update={"calibrate": calibrate})

    def needs(tokens: int) -> Estimate:
        return Estimate(with_tokens(tokens), layout, schemes, room.hardware)

    def disk(tokens: int) -> float:
        return needs(tokens).disk(cached=False)

    tokens, fewest = wanted_tokens(params, layout, on_gpu), wanted_tokens(params, layout, False)
    scratch = max(3 * layout.weights * (4 if layout.dtype == "float32" else 2), SMALL_DISK)
    while tokens // 2 >= fewest and disk(tokens) > scratch and scratch >= disk(fewest):
        tokens //= 2
    while tokens // 2 >= fewest and needs(tokens).read_again() > MOST_READ_AGAIN:
        tokens //= 2
    while tokens > FEWEST_TOKENS and any(
        needed > there for *_, needed, there in _amounts(with_tokens(tokens), layout, schemes, room)
    ):
        tokens = max(tokens // 2, FEWEST_TOKENS)
    return with_tokens(tokens)


def longest_row(params: Params, layout: Layout, schemes: Schemes, most: int, room: Room) -> int:
    """Return how long rows can be on this machine, up to `most` tokens. It goes in doublings."""
    length = min(params.data.text_len, most)
    while length < most:
        data = params.data.model_copy(update={"seq_len": min(2 * length, most)})
        amounts = _amounts(params.model_copy(update={"data": data}), layout, schemes, room)
        if any(needed > there for *_, needed, there in amounts):
            break
        length = data.text_len
    return length
