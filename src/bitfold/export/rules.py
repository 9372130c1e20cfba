"""What each format can hold exactly. No torch import, so that resolve refuses before any work."""

from bitfold.config.jobs import Activations
from bitfold.config.methods import trained_parts
from bitfold.config.params import Params
from bitfold.errors import BitfoldError, some
from bitfold.models.layout import Layout
from bitfold.quant.scheme import Scheme

GGUF_BLOCK = 32


def symmetric_width(scheme: Scheme) -> int:
    """The bits of the plain symmetric grid that holds this one's levels."""
    return scheme.width + (scheme.midrise or not scheme.symmetric)


def check_formats(
    params: Params, layout: Layout, plan: dict[str, Scheme], activations: Activations | None
) -> None:
    for name in params.export.formats:
        if name == "peft":
            _refuse(name, _peft(params))
        else:
            check_format(name, layout, plan, activations)
        if name == "compressed-tensors" and params.quant.target_bits and _is_unpacked(layout):
            _refuse(
                name,
                f"it packs only one width for {layout.model_type}, so the file would break "
                "quant.target_bits. Use bitfold.",
            )


def _is_unpacked(layout: Layout) -> bool:
    """Whether transformers unpacks the weights as it loads them."""
    return layout.seq2seq or any(matrix.transposed for matrix in layout.layers.values())


def check_format(
    name: str, layout: Layout, plan: dict[str, Scheme], activations: Activations | None
) -> None:
    if name == "compressed-tensors":
        _refuse(name, _compressed_tensors(layout, activations))
    elif name != "bitfold" and activations:
        _refuse(
            name,
            "it has no way to say that activations are quantized, so it would not be the "
            "model that was measured. Use compressed-tensors or bitfold.",
        )
    elif name == "gguf":
        _refuse(name, layout.gguf_obstacle or _gguf(layout, plan))


def _refuse(name: str, obstacle: str | None) -> None:
    if obstacle:
        raise BitfoldError(f"export.formats: cannot write {name}: {obstacle}")


def _peft(params: Params) -> str | None:
    if params.train.method not in ("lora", "qlora"):
        return f"it needs train.method lora or qlora, not {params.train.method}"
    if trained_parts(params.train):
        return "an adapter cannot hold what train.also trains. Set train.also: null."
    return None


def _compressed_tensors(layout: Layout, activations: Activations | None) -> str | None:
    instead = "export.formats: [bitfold] holds any setting."
    if experts := [name for name in layout.uncovered if ".experts." in name]:
        return f"transformers would expect {some(experts, 1)} to be packed too. {instead}"
    if not activations:
        return None
    if _is_unpacked(layout):
        return f"its reader does not quantize the activations of {layout.model_type}. {instead}"
    if activations.query_bits not in (None, activations.kv_bits):
        return (
            "it gives queries, keys and values one width. Set quant.queries: false, or make "
            f"quant.act_bits and quant.kv_bits equal. {instead}"
        )
    if activations.kv_bits and activations.range != "dynamic":
        return f"its static KV ranges have no zero point. Set quant.act_range: dynamic. {instead}"
    return None


def _gguf(layout: Layout, plan: dict[str, Scheme]) -> str | None:
    if narrow := [name for name in plan if layout.matrix(name).columns % GGUF_BLOCK]:
        return (
            f"its blocks of {GGUF_BLOCK} do not divide the rows of {some(narrow)}. "
            "Leave those in float with quant.layers."
        )
    for scheme in plan.values():
        if isinstance(scheme.group_size, int) and scheme.group_size % GGUF_BLOCK:
            return f"its blocks are wider. Set quant.group_size to a multiple of {GGUF_BLOCK}."
        if symmetric_width(scheme) > 8:
            return "it has no asymmetric 8-bit type. Set quant.symmetric: true."
    return None
