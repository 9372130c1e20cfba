"""What only large models meet, brought down to tiny ones by lowering its threshold."""

import re
import weakref
from copy import deepcopy

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from benchmarks.llama_cpp import llama
from benchmarks.random_models import layout_of
from bitfold import console
from bitfold.checkpoint.changes import Changes
from bitfold.checkpoint.standalone import Standalone
from bitfold.config.jobs import ModelRef
from bitfold.config.reading import nested, parse_params
from bitfold.core import gptq, guided, rounder
from bitfold.core.hessians import Gram
from bitfold.devices import Hardware
from bitfold.errors import BitfoldError
from bitfold.export import stock_check
from bitfold.export.dense import Dense
from bitfold.export.exporter import ExportInput
from bitfold.files import write_json
from bitfold.formats.grid import round_to_codes
from bitfold.formats.scheme import Scheme, Search
from bitfold.models.describe import describe
from bitfold.models.graph import sample_logits
from bitfold.models.lazy import lazy_layers
from bitfold.models.load import load_folder, open_model
from bitfold.plan.defaults import with_method
from bitfold.plan.fit import Room, with_fitting_tokens
from bitfold.plan.memory import Estimate
from bitfold.plan.schemes import choose_schemes
from bitfold.run.runner import whole_run
from bitfold.run.workspace import EXPECTED
from bitfold.store import SeriesStore
from bitfold.tensorfile import Computed, OnDisk
from tests.solving import CPU, curvatures_of, kl_after, moments, quantized, source
from tests.test_gguf import logged, needs_llama_cpp
from tests.tiny import make_model, make_tokenizer, save_model

NEAREST = {"train.method": "none", "ptq.method": "rtn"}
TYPES = "Q4_K", "IQ4_XS", "IQ2_XS", "IQ3_S", "Q4_1", "MXFP4", "FP8"


def decoded(grid, positions):
    return grid.decode(round_to_codes(positions, grid.scheme))


@pytest.mark.parametrize("is_guided", [False, True])
@pytest.mark.parametrize(
    "scheme", [Scheme(3, 32), Scheme(4, None, symmetric=False), *map(Scheme.named, TYPES)], ids=str
)
def test_a_batch_of_experts_is_solved_as_each_is_alone(scheme, is_guided, monkeypatch):
    monkeypatch.setattr("bitfold.core.descent.STILL_MOVING", 0)  # It goes by all rows in hand.
    torch.manual_seed(0)
    hessians = torch.stack(
        [moments(256, 600) * torch.outer(s, s) for s in torch.rand(3, 256) + 0.2]
    )
    weights = [torch.randn(rows, 256) for _ in hessians for rows in (4, 8)]
    together = rounder.Rounder(hessians, 0.01, Search(), is_guided).solve(weights, scheme)
    for index, hessian in enumerate(hessians):
        pair = slice(2 * index, 2 * index + 2)
        alone = rounder.Rounder(hessian, 0.01, Search(), is_guided).solve(weights[pair], scheme)
        ours, expected = (torch.cat([decoded(*p) for p in ps]) for ps in (together[pair], alone))
        # A sum in another order may flip a code, and with it the rest of that row.
        assert ours.isclose(expected, rtol=2e-3, atol=1e-6).all(1).sum() >= 10


def test_only_the_hessian_that_cannot_be_factored_gets_more_damping():
    torch.manual_seed(0)
    good, singular = moments(16), torch.ones(16, 16)
    both = gptq.factorize(torch.stack([good, singular]), 0.0)
    torch.testing.assert_close(both.variances[0], gptq.factorize(good, 0.0).variances)
    assert both.retries == gptq.factorize(singular, 0.0).retries == 1


def test_experts_sampled_together_get_the_costs_that_they_have_alone(monkeypatch):
    def costs():
        made = quantized({"quant.target_bits": 4}, "qwen3_moe", 16)[1]
        return torch.tensor(
            [
                cost * made.layers[n].scheme.levels ** 2
                for n, cost in made.costs.items()
                if "experts" in n
            ]
        )

    together = costs()
    monkeypatch.setattr(
        "bitfold.core.problem.Problem.batches", lambda _, groups, __: ([g] for g in groups)
    )
    assert (together / costs()).log().abs().max() < 0.3


def test_g_in_parts_is_the_blocks_of_the_whole_one_and_still_guides(monkeypatch):
    def gate_and_up():
        return next(c for c in curvatures_of(make_model())[0] if len(c.costs) == 256)

    (whole,) = gate_and_up().outputs
    monkeypatch.setattr("bitfold.config.solver.TALLEST_OUTPUT_CURVATURE", 100)
    curvature = gate_and_up()
    places = curvature.by_part(torch.arange(256))
    assert [rows.tolist() for rows in places][1] == [*range(43, 86), *range(171, 214)]
    torch.testing.assert_close(curvature.outputs, [whole[rows][:, rows] for rows in places])
    up = curvature.only([list(curvature.heights)[1]])
    torch.testing.assert_close(up.outputs[1], whole[171:214, 171:214])

    weights = {name: torch.randn(128, 64) for name in curvature.heights}
    schemes = dict(zip(weights, (Scheme(3, 32), Scheme(4, 32)), strict=True))

    def loss(parts):
        solved = guided.guided(
            weights, schemes, rounder.Rounder(curvature.inputs, 0.01, Search(), True), parts
        )
        error = torch.cat([decoded(*solved[name]) - weights[name] for name in weights])
        return (whole @ error @ curvature.inputs @ error.T).trace()

    assert loss([part + 0.1 * part.diag().diag() for part in curvature.outputs]) < 0.9 * loss([])
    assert kl_after({"quant.bits": 4}) < 0.8 * kl_after({"quant.bits": 4, "ptq.method": "rtn"})


def test_a_curvature_in_16_bits_keeps_columns_of_any_size():
    torch.manual_seed(0)
    sizes = torch.logspace(-6, 6, 300)
    sizes[7] = 0
    exact = moments(300) * torch.outer(sizes, sizes)
    packed = Gram(exact.triu()).packed(in_16_bits=True)
    roots = exact.diag().sqrt()
    assert ((packed.matrix(CPU) - exact).abs() <= 1.6e-5 * torch.outer(roots, roots)).all()
    assert {panel.itemsize for panel in packed.panels} == {2}


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_recomputed_inputs_give_the_same_curvatures_from_less_disk(monkeypatch, family):
    depth = {"num_layers": 5} if family == "t5" else {"num_hidden_layers": 10}
    model, most, put = make_model(family, **depth), [], SeriesStore.put

    def counting(store, *arguments):
        put(store, *arguments)
        most.append(len(list(store.folder.glob("*.zip"))))

    monkeypatch.setattr(SeriesStore, "put", counting)
    expected = curvatures_of(model, use_bfloat16=True)[0]
    assert (max(most), len(most)) == (10, 10)
    most.clear()
    monkeypatch.setattr("bitfold.core.backward.checkpoint_stride", lambda *_: 4)
    for ours, theirs in zip(curvatures_of(model, use_bfloat16=True)[0], expected, strict=True):
        assert ours.inputs.equal(theirs.inputs) and ours.outputs[0].equal(theirs.outputs[0])
    assert (max(most), len(most)) == (4, 16)


def test_blocks_that_share_keys_and_values_are_measured_alone_as_together(
    monkeypatch, model_folder
):
    model, layout = source("gemma4_text")
    assert list(map(len, layout.block_groups)) == [1] * 4
    assert (
        describe(deepcopy(model).bfloat16(), make_tokenizer()).block_groups == layout.block_groups
    )
    alone = curvatures_of(deepcopy(model))[0]
    monkeypatch.setattr("bitfold.models.describe.find_block_groups", lambda _, called, __: [called])
    for ours, expected in zip(alone, curvatures_of(deepcopy(model))[0], strict=True):
        torch.testing.assert_close(
            (ours.inputs, ours.outputs), (expected.inputs, expected.outputs), rtol=1e-3, atol=1e-4
        )
    opened = open_model(
        ModelRef(name=str(model_folder("gemma4_text")), revision=None, fingerprint="")
    )
    table, read = lazy_layers(opened)["model.embed_tokens_per_layer"].source, OnDisk.read
    monkeypatch.setattr(
        OnDisk, "read", lambda t: pytest.fail("read whole") if t is table else read(t)
    )
    stock = load_folder(model_folder("gemma4_text"), False)
    torch.testing.assert_close(sample_logits(opened), sample_logits(stock), atol=0, rtol=0)


@pytest.mark.parametrize("solver", ["rtn", "guided"])
def test_a_head_that_is_rounded_in_parts_is_the_same(monkeypatch, solver):
    def head():
        changes = {"quant.layers": [{"match": "embeddings", "type": "Q4_1"}], "ptq.method": solver}
        return quantized(changes)[1].layers["model.embed_tokens"].dequantize()

    monkeypatch.setattr("bitfold.core.descent.STILL_MOVING", 0)
    whole = head()
    monkeypatch.setattr(rounder, "LARGEST_WHOLE", 20_000)
    monkeypatch.setattr("bitfold.formats.weight.WEIGHTS_AT_ONCE", 5000)
    assert head().eq(whole).all(1).float().mean() > 0.95


@pytest.mark.parametrize(
    "changes",
    [
        {
            "export.formats": ["gguf", "compressed-tensors", "bitfold"],
            "train.method": "none",
            "ptq.method": "gptq",
        },
        {"train.method": "lora", "export.formats": ["dense", "peft"]},
    ],
    ids=["quantized", "tuned"],
)
def test_no_stage_but_training_holds_more_as_the_model_deepens(
    new_project, tmp_path, monkeypatch, changes
):
    """Every tensor that is read from a file or computed from one is counted while it lives."""
    alive, peaks = weakref.WeakValueDictionary(), {}

    def counted(read):
        def counting(tensor):
            values = read(tensor)
            alive[id(values.untyped_storage())] = values.untyped_storage()
            peaks[project.ran[-1]] = max(
                peaks.get(project.ran[-1], 0), sum(s.nbytes() for s in alive.values())
            )
            return values

        return counting

    for kind in OnDisk, Computed:
        monkeypatch.setattr(kind, "read", counted(kind.read))
    monkeypatch.setattr("bitfold.models.lazy.SHARE_FOR_WEIGHTS", 0)
    monkeypatch.setattr(stock_check, "WEIGHTS_CHECKED_AT_ONCE", 1)
    by_depth = []
    for depth in 2, 4:
        model = save_model(tmp_path / str(depth), num_hidden_layers=depth, initializer_range=0.09)
        project = new_project(name=f"run {depth}")
        by_depth.append(peaks := {})
        project.run(changes | {"model.name": str(model)}, "export")
        alive.clear()
    shallow, deep = by_depth
    assert {stage for stage in deep if deep[stage] > 1.1 * shallow[stage]} <= {"train"}
    assert {"ptq", "perplexity", "export"} <= deep.keys()


@pytest.mark.parametrize(
    ("family", "quant"),
    [
        *((family, {}) for family in ("gpt2", "t5", "qwen3_moe", "gemma4_text", "qwen3_5")),
        ("llama", {"bits": 8, "act_bits": 8, "act_range": "static", "kv_type": "FP8"}),
    ],
    ids=str,
)
def test_a_folder_comes_in_shards_and_is_checked_a_block_at_a_time(
    new_project, monkeypatch, family, quant
):
    monkeypatch.setattr("bitfold.export.transformers_folder.SHARD_BYTES", 60_000)
    monkeypatch.setattr(stock_check, "WEIGHTS_CHECKED_AT_ONCE", 1)
    monkeypatch.setattr(stock_check, "load_folder", None)
    project = new_project(family).run(NEAREST | {"quant": {"group_size": 32} | quant}, "export")
    assert len(list(project.artifact("export").glob("*/model-*-of-*.safetensors"))) > 1
    assert project.metrics("export")["compressed_tensors"]["max_weight_error"] == 0
    if family == "qwen3_moe":
        stock = AutoModelForCausalLM.from_pretrained(
            project.artifact("export/compressed-tensors"), dtype=torch.float32
        )
        torch.testing.assert_close(
            sample_logits(stock), sample_logits(project.final_model()), atol=1e-4, rtol=0
        )


@pytest.mark.parametrize(
    "part", ["language_model.layers.1.mlp.up_proj", "visual.blocks.0.mlp.linear_fc1", "lm_head"]
)
def test_a_check_in_parts_misses_no_weight(tmp_path, model_folder, monkeypatch, part):
    monkeypatch.setattr(stock_check, "WEIGHTS_CHECKED_AT_ONCE", 1)
    ref = ModelRef(name=str(model_folder("qwen3_5")), revision=None, fingerprint="")
    final = Standalone(ref, open_model(ref), Changes(), make_tokenizer(), model_folder("qwen3_5"))
    given = ExportInput(final, describe(final.model, final.tokenizer))
    Dense().write(given, tmp_path)
    tensors = {key: t.clone() for key, t in load_file(tmp_path / "model.safetensors").items()}
    next(t for key, t in tensors.items() if key.endswith(f"{part}.weight"))[3, 5] += 1e-6
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(BitfoldError, match=f"other weights in .*{part}"):
        Dense().verify(given, tmp_path)


@needs_llama_cpp
def test_llama_cpp_runs_a_gguf_in_shards_that_keep_to_the_size(new_project, monkeypatch):
    for module in "write", "exporter":
        monkeypatch.setattr(f"bitfold.export.gguf.{module}.LARGEST_FILE", 30_000)
    project = new_project().run(
        NEAREST | {"export.formats": ["gguf"], "quant.max_mb": 0.08}, "export"
    )
    first, *rest = sorted(project.artifact("export/gguf").glob("*.gguf"))
    assert rest and 0.95 * 80_000 < sum(file.stat().st_size for file in (first, *rest)) <= 80_000
    assert f"-m {first.name}" in project.artifact("export/gguf/README.md").read_text()
    llama("gguf-split", "--merge", first, merged := first.with_name("merged.gguf"))
    scoring = "-f", project.settings["data"]["test"], "-c", 32, "--chunks", 2, "-t", 1
    said = [logged(r"\[2\]", "llama-perplexity", "-m", file, *scoring) for file in (first, merged)]
    assert len({re.search(r"\[1\]([\d.]+)", output)[1] for output in said}) == 1


@pytest.mark.parametrize("export", ["gguf", "compressed-tensors"])
@pytest.mark.parametrize(
    ("size", "memory", "gpu"), [("8B", 16, 16), ("30B-A3B", 20, 24), ("32B", 32, 24)]
)
def test_the_plain_command_is_planned_within_the_machines_that_users_have(
    size, memory, gpu, export, monkeypatch
):
    # The whole text must fit, though by default these GPUs take less of it to save time.
    monkeypatch.setattr("bitfold.plan.fit.MOST_READ_AGAIN", float("inf"))
    layout = layout_of(size)
    quant = {"quant.max_mb": round(0.61e-6 * layout.weights)} if export == "gguf" else {}
    params = with_method(parse_params(nested({"export.formats": [export]} | quant)))
    schemes = choose_schemes(params, layout, tied=False)
    for hardware in Hardware("cpu", 0, False), Hardware("cuda", gpu * 1e9, True):
        settled = with_fitting_tokens(params, layout, schemes, Room(1e12, hardware, 1e13, True))
        assert settled.calibrate.tokens >= (200_000 if hardware.gpu_bytes else 30_000)
        estimate = Estimate(settled, layout, schemes, hardware)
        for stage, need in estimate.stages().items():
            assert estimate.host(stage, need, one_process=True) < memory * 1e9, stage
            assert need.device < gpu * 1e9 or not hardware.gpu_bytes, stage
        assert estimate.disk(cached=False) < 3 * 2 * layout.weights


def test_progress_is_of_the_whole_run_at_the_pace_so_far(project, monkeypatch, capsys):
    workspace = project.workspace
    write_json(workspace.timing_file("baseline"), {"seconds": 9e9})  # of an earlier run
    monkeypatch.setattr(console.time, "monotonic", lambda: 0.0)
    console.time.sleep(0.02)
    write_json(
        workspace.timing_file(EXPECTED),
        {"tokenize": 600, "baseline": 600, "calibrate": 1200, "ptq": 600},
    )
    write_json(workspace.timing_file("tokenize"), {"seconds": 1800})
    run = whole_run("calibrate", workspace)
    assert (run.before, run.stage, run.after) == (2400, 2400, 1200)
    assert run.status() == "40% of the run, about 60 minutes left"
    assert run.status(at_least=6000) == "25% of the run, about 2.0 hours left"
    with console.showing(run):
        list(console.progress(range(2), "Curvatures", "block"))
    assert "40% of the run" in capsys.readouterr().err
    write_json(workspace.timing_file("tokenize"), {"seconds": 5})  # Its text was kept.
    assert whole_run("calibrate", workspace).stage == 1200
