"""Combinations of parameters that cannot work, or in which one has no effect."""

from collections.abc import Iterator
from importlib.util import find_spec

from bitfold.config.cluster import read_cluster
from bitfold.config.methods import METHODS
from bitfold.config.params import (
    EXPORTS,
    FILE_SIZE_KEYS,
    FLOAT_BITS,
    USUAL_BITS,
    Params,
    TrainParams,
)
from bitfold.config.reading import flatten
from bitfold.console import notice
from bitfold.errors import BitfoldError
from bitfold.export.exporter import SizedExporter
from bitfold.export.table import exporter
from bitfold.formats.scheme import FLOAT_TYPES
from bitfold.plan.schemes import always_packs_embeddings, budget_types

METHOD_KEYS = {key for traits in METHODS.values() for key in traits.reads}


def check_combinations(params: Params) -> None:
    if problems := [message for broken, message in _combinations(params) if broken]:
        raise BitfoldError("\n  ".join(problems))
    for key, reason in idle_settings(params).items():
        notice(f"{key} has no effect {reason}")


def idle_settings(params: Params) -> dict[str, str]:
    """Return the keys that differ from their defaults and do nothing, each with the reason."""
    defaults = flatten(Params().model_dump())
    changed = [k for k, value in flatten(params.model_dump()).items() if value != defaults.get(k)]
    if params.quant.bits == USUAL_BITS:
        changed.remove("quant.bits")
    return {
        key: reason
        for prefix, reason in _without_effect(params)
        for key in changed
        if key == prefix or key.startswith(f"{prefix}.")
    }


def check_columns(params: Params) -> None:
    columns = [name.strip().lower() for _, name in params.data.columns if name]
    if repeated := {name for name in columns if columns.count(name) > 1}:
        raise BitfoldError(f"data.columns gives {min(repeated)} two roles")


def _combinations(params: Params) -> Iterator[tuple[bool, str]]:
    train, quant, harness = params.train, params.quant, params.lm_eval
    traits = train.traits
    cluster = read_cluster(train, explain=True)
    yield (
        train.trains_anything and train.batch_size < cluster.num_processes,
        f"train.batch_size is shared by {cluster.num_processes} processes, so needs that many rows",
    )
    for unfit, setting in (
        (train.method == "qlora", "train.method: qlora"),
        (train.precision == "float16", "train.precision: float16"),
        (train.offload_optimizer, "train.offload_optimizer"),
        (bool(train.histograms), "train.histograms"),
    ):
        yield cluster.sharded and unfit, f"{setting} does not work under FSDP"
    yield (
        train.rule == "sam" and train.precision == "float16",
        "train.rule: sam cannot run under float16's loss scaling; use bfloat16 or float32",
    )
    yield (
        train.method == "scales" and train.scales == "fixed",
        "train.method: scales with train.scales: fixed has nothing to train",
    )
    yield (
        quant.act_range == "learned" and not traits.rounds,
        f"quant.act_range: learned needs a quantization-aware method, not {train.method}",
    )
    yield (
        bool(quant.kv_type) and quant.kv_bits not in (None, 8),
        f"quant.kv_type: FP8 has 8 bits, but quant.kv_bits is {quant.kv_bits}",
    )
    yield (
        bool(quant.type and quant.target_bits),
        "quant.target_bits allocates the bits of uniform grids, so it cannot go with quant.type",
    )
    sizes = [f"quant.{key}" for key in FILE_SIZE_KEYS if getattr(quant, key)]
    yield len(sizes) > 1, f"{' and '.join(sizes)} each give the size. Set one."
    for key in sizes[:1]:
        yield (
            bool(quant.type or quant.target_bits),
            f"{key} chooses the types, so it cannot go with quant.type or quant.target_bits",
        )
        yield (
            not quant.max_mb and params.export.formats[:1] != ["gguf"],
            f"{key} is for llama.cpp, so gguf must be the first of export.formats",
        )
    yield (
        bool(quant.target_bits) and always_packs_embeddings(params),
        "quant.target_bits is for uniform grids. For mlx, set quant.max_mb",
    )
    formats, types = params.export.formats, budget_types(params)
    sized = sorted(name for name in EXPORTS if isinstance(exporter(name), SizedExporter))
    yield (
        bool(quant.max_mb) and not set(formats[:1]) & set(sized),
        f"quant.max_mb is the size of the first of export.formats, which must be "
        f"{' or '.join(sized)}",
    )
    for key in params.export.files:
        yield "gguf" not in formats, f"export.{key} needs gguf in export.formats (--format gguf)"
    chooser = sizes[0] if sizes else "quant.max_mb"
    for name in formats[1:]:
        yield (
            any(kind not in exporter(name).types for kind in types),
            f"{chooser} chooses among the types of {formats[0]}, and {name} lacks them",
        )
    yield (
        quant.bits == 1 and quant.grid == "integer",
        "quant.grid: a 1-bit grid has no level at 0; use auto",
    )
    yield (
        params.calibrate.storage == "fixed" and quant.bits == 8,
        "calibrate.storage: fixed has no bit left for a fraction at 8 bits; use auto",
    )
    yield (
        bool(train.histograms) and not train.tensorboard,
        "train.histograms needs train.tensorboard",
    )
    yield (
        train.start_from is not None and not train.trains_anything,
        "train.start_from needs the train.method of the earlier run",
    )
    for needed, package in (
        (train.tensorboard, "tensorboard"),
        (train.method == "qlora", "bitsandbytes"),
    ):
        yield needed and not find_spec(package), f"this run needs: pip install {package}"
    for extra in params.perplexity.extra:
        yield (
            params.holds_out_test and not extra.data,
            f"perplexity.extra {extra.name} needs its own `data`, since the test is held-out rows",
        )
    for task in harness.files.keys() - {*harness.tasks, train.select_by}:
        yield True, f"lm_eval.files names {task}, which is not in lm_eval.tasks"
    names = ["test", *(extra.name for extra in params.perplexity.extra)]
    yield len(set(names)) < len(names), "perplexity.extra: names must differ, and not be 'test'"
    for key, items in (("lm_eval.tasks", harness.tasks), ("export.formats", params.export.formats)):
        yield len(set(items)) < len(items), f"{key} repeats an entry"


def _without_effect(params: Params) -> Iterator[tuple[str, str]]:
    train, quant = params.train, params.quant
    traits, with_method = train.traits, f"with train.method {train.method}"
    unread = METHOD_KEYS - set(traits.reads)
    if not train.trains_anything:
        unread = set(TrainParams.model_fields) - {"method", "also"}
    yield from ((f"train.{key}", with_method) for key in sorted(unread))
    if not traits.masks:
        for key in ("sparsity", "block_size", "partitions", "importance"):
            yield f"calibrate.{key}", with_method
    if not traits.rounds:
        yield "calibrate.storage", with_method
        yield "calibrate.init", f"{with_method}; see ptq.method"
    elif not (quant.layers or quant.has_size or always_packs_embeddings(params)) or (
        (quant.has_size or params.calibrate.init == "guided")
        and not train.parts & {"head", "embeddings"}
    ):
        yield "ptq.method", f"{with_method}, which leaves nothing in float; see calibrate.init"
    if "guided" not in (params.calibrate.init if traits.rounds else None, params.ptq.method):
        yield "calibrate.drift", "without the guided solver"
    if params.calibrate.samples != "auto":
        for key in ("tokens", "own_text"):
            yield f"calibrate.{key}", "unless calibrate.samples is auto"
    if not params.perplexity.chat.answers:
        for key in ("max_new_tokens", "long_len", "must_end"):
            yield f"perplexity.chat.{key}", "when perplexity.chat.answers is 0"
    for rule in ("sam", "nso"):
        if train.rule != rule:
            yield f"train.{rule}", f"unless train.rule is {rule}"
    if train.epochs:
        yield "train.steps", "when train.epochs is set"
    if params.calibrate.storage == "integer" or train.adapter_init == "loftq":
        yield "train.centring", "on integer storage or a LoftQ start"
    elif train.method == "qat" and params.calibrate.init == "rtn":
        yield "train.centring", "on qat from rtn, which trains the source's own weights"
    if train.warmup_steps is not None:
        yield "train.warmup", "when train.warmup_steps is set"
    if train.schedule == "constant":
        yield "train.final_lr_fraction", "on a constant schedule"
    if quant.target_bits:
        yield "quant.bits", "when quant.target_bits is set"
    if not quant.fit_gb:
        yield "quant.fit_context", "without quant.fit_gb (--fit)"
    if always_packs_embeddings(params):
        for key in ("symmetric", "grid", "range"):
            yield f"quant.{key}", "on MLX's types"
    choosers = (key for key in ("preset", "fit_gb", "max_mb", "type") if getattr(quant, key))
    if chooser := next((f"quant.{key}" for key in choosers), None):
        yield "quant.bits", f"when {chooser} is set"
        named = quant.type or budget_types(params)
        if named and all(rule.bits in (None, FLOAT_BITS) for rule in quant.layers):
            for key in ("group_size", "symmetric", "grid", "range"):
                yield f"quant.{key}", f"on the named types that {chooser} asks for"
    if quant.range != "lp" and quant.symmetric:
        yield "quant.range_p", "unless quant.range is lp"
    if quant.range != "minmax":
        yield "quant.percentile", "unless quant.range is minmax"
    integer_cache = quant.kv_bits and not quant.has_float_cache
    if not (quant.act_bits or integer_cache):
        yield "quant.act_range", "without quant.act_bits or an integer KV cache"
    if not (quant.act_bits and integer_cache):
        yield "quant.queries", "without both quant.act_bits and an integer KV cache"
    if not quant.act_bits or (quant.type in FLOAT_TYPES and not quant.layers):
        yield "quant.act_symmetric", "without integer activations"
    if not train.tunes_in_float:
        yield "ptq.score_tuned", with_method
    if not params.data.samples_itself:
        yield "data.self_tokens", "unless data.train is self"
    if params.data.validation is not None:
        yield "data.validation_fraction", "when data.validation is set"
