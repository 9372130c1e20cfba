"""The core on tiny models in memory, with no stage and no file of the pipeline."""

from copy import deepcopy
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from bitfold.config.jobs import ModelRef
from bitfold.config.reading import nested, overlay, parse_params
from bitfold.config.solver import Measurement
from bitfold.core.measure import measure
from bitfold.data.batches import collate
from bitfold.formats.grid import round_to_codes
from bitfold.formats.weight import QuantizedWeight
from bitfold.models.describe import describe
from bitfold.models.experts import split_experts
from bitfold.plan.plan import make_plan
from bitfold.run.rounding import Stores, quantize_rest
from bitfold.store import Store
from tests.tiny import VOCABULARY, corpus, make_model, make_tokenizer

CPU = torch.device("cpu")
REF = ModelRef(name="tiny", revision=None, fingerprint="")
USUAL = {"train.method": "none", "quant.group_size": 32, "export.formats": ["bitfold"]}
USUAL |= {"calibrate.precision": "float32"}


def moments(width, count=200):
    samples = torch.randn(count, 4) @ torch.randn(4, width) + 0.5 * torch.randn(count, width)
    return samples.T @ samples


def stored(grid, positions):
    """The weight as a checkpoint has it, which must lose nothing."""
    weight = QuantizedWeight.from_positions(positions, grid)
    assert weight.dequantize().equal(grid.decode(round_to_codes(positions, grid.scheme)))
    return weight


def curvatures_of(model, batches=1, part=None, use_bfloat16=False):
    """Those of the blocks, or of the embeddings or the head, on random tokens."""
    tokens = torch.randint(VOCABULARY, (batches, 8, 32), generator=torch.Generator().manual_seed(0))
    keys = ["input_ids", "decoder_input_ids"] if model.config.is_encoder_decoder else ["input_ids"]
    windows = [dict.fromkeys(keys, batch) for batch in tokens]
    layout = describe(model.requires_grad_(False), make_tokenizer())
    measurement = Measurement(
        targets={getattr(layout, part).name: getattr(layout, part)} if part else layout.layers,
        block_groups=layout.block_groups,
        hessians=False,
        curvatures=True,
        output_curvatures=True,
        use_bfloat16=use_bfloat16,
        seed=0,
    )
    with TemporaryDirectory() as folder:
        statistics = measure(model, windows, measurement, CPU, Store(Path(folder)))
        packed = [c for position in statistics.positions for c in statistics.curvatures(position)]
        return [curvature.unpack(CPU) for curvature in packed], windows


@cache
def source(family):
    model = split_experts(make_model(family)).requires_grad_(False)
    return model, describe(model, make_tokenizer())


@cache
def text_rows():
    tokens = torch.tensor(make_tokenizer()("".join(corpus()))["input_ids"])
    rows = tokens[: len(tokens) // 32 * 32].view(-1, 32)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    return [(row, None) for row in rows[order].tolist()]


def plan_of(changes, family="llama"):
    params = parse_params(overlay(nested(USUAL), nested(changes)))
    return make_plan(params, REF, source(family)[1])


def quantized(changes, family="llama", samples=8, folder=None):
    """Return the model after `ptq`, its changes and the metrics."""
    model = deepcopy(source(family)[0])
    with TemporaryDirectory() as scratch:
        stores = Stores.inside(Store(Path(folder or scratch)))
        job = plan_of(changes, family).ptq
        made, metrics = quantize_rest(model, job, text_rows()[:samples], stores)
        return model, made.in_memory(), metrics


@torch.no_grad()
def kl_after(changes, family="llama", samples=64):
    """From the original, on rows that calibration did not see."""
    model, original = quantized(changes, family, samples)[0], source(family)[0]
    inputs = collate(text_rows()[-150:], model.config).inputs
    before, after = (m(**inputs, use_cache=False).logits.log_softmax(-1) for m in (original, model))
    return float((before.exp() * (before - after)).sum(-1).mean())
