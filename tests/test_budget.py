"""Budgets in bits and in bytes, against brute force and the files themselves."""

import itertools
import re
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bitfold.checkpoint.manifest import layer_entries
from bitfold.core import allocate
from bitfold.core.backward import BackwardPass
from bitfold.core.gptq import importance
from bitfold.errors import BitfoldError
from bitfold.formats.grid import quantize, round_to_codes
from bitfold.formats.scheme import Scheme, Search
from tests.solving import kl_after
from tests.tiny import save_model

GGUF, PACKED = {"export.formats": ["gguf"]}, {"export.formats": ["compressed-tensors"]}
PTQ = {"train.method": "none", "ptq.method": "guided"}
BEST = {"calibrate.init": "guided", "train.method": "scales", "train.also": ["norms"]}
OFFERS = st.lists(st.tuples(st.integers(1, 400), st.integers(0, 99)), min_size=1, max_size=4)


@given(offers=st.lists(OFFERS, min_size=1, max_size=5), spare=st.integers(0, 900))
def test_the_knapsack_finds_the_least_cost_that_fits(offers, spare):
    def sums(choice):
        return [sum(column) for column in zip(*choice, strict=True)]

    total = sum(min(own)[0] for own in offers) + spare
    every = map(sums, itertools.product(*offers))
    chosen = zip(offers, allocate.knapsack(offers, total), strict=True)
    size, cost = sums(own[index] for own, index in chosen)
    assert size <= total
    assert cost == min(cost for size, cost in every if size <= total)


def test_sizes_too_fine_for_the_table_still_fill_the_total():
    torch.manual_seed(0)
    sizes = torch.randint(10**5, 10**6, (60,)).tolist()
    offers = [[(size * bits, size / 4**bits) for bits in range(2, 7)] for size in sizes]
    total = int(3.7 * sum(sizes))
    spent = sum(
        own[at][0] for own, at in zip(offers, allocate.knapsack(offers, total), strict=True)
    )
    assert total - 10**5 < spent <= total


@pytest.mark.parametrize("scheme", [Scheme(3, 32), Scheme(4, "tensor"), Scheme.named("Q4_K")])
def test_a_few_rows_tell_the_cost_of_the_whole_matrix(scheme):
    torch.manual_seed(0)
    weight = torch.randn(600, 256) * (0.3 * torch.randn(600, 1)).exp()
    rows, columns = (2 * torch.randn(600)).exp(), torch.randn(256).exp()
    grid, positions = quantize(weight, scheme, Search(), importance(columns))
    whole = rows @ (grid.decode(round_to_codes(positions, scheme)) - weight).square() @ columns / 2
    found = allocate.sample_costs(weight, rows, columns, [scheme], Search())
    assert found[scheme] == pytest.approx(float(whole), rel=0.1)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", ["Q2_K", "IQ4_XS"])
def test_a_huge_weight_in_a_costly_column_does_not_hide_the_other_rows(name, seed):
    """As in the layer that makes granite-4.0-350m's huge activations."""
    torch.manual_seed(seed)
    scheme, weight = Scheme.named(name), torch.randn(600, 1024)
    rows, columns = torch.ones(600), torch.ones(1024)
    weight[7, 3], columns[3] = 150, 4000
    grid, positions = quantize(weight, scheme, Search(), importance(columns))
    whole = rows @ (grid.decode(round_to_codes(positions, scheme)) - weight).square() @ columns / 2
    found = allocate.sample_costs(weight, rows, columns, [scheme], Search())
    assert 0.6 < found[scheme] / whole < 1.6


@pytest.fixture
def project_of(new_project, tmp_path):
    def make(family="llama", **sizes):
        project = new_project(family)
        project.settings["model.name"] = str(save_model(tmp_path / "model", family, **sizes))
        return project

    return make


def file_bytes(project):
    (file,) = [*project.artifact("export").glob("*/model.[gs]*")]
    return file.stat().st_size


WIDE = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.04}
DEEP = WIDE | {"num_hidden_layers": 6}  # so that a step in one layer's width is under 1%


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "sizes", "changes", "mb"),
    [
        ("llama", WIDE, GGUF | BEST, 0.42),
        ("llama", WIDE, GGUF | {"train.method": "lr_qat"}, 0.4),
        ("granitemoehybrid", {}, GGUF | PTQ, 0.09),
        ("qwen2", {}, GGUF | {"train.method": "qat"}, 0.11),
        ("llama", {}, GGUF | {"train": {"method": "scales", "also": ["head"]}}, 0.11),
        (
            "llama",
            {},
            GGUF | {"train.method": "lora", "quant.layers": [{"match": "v_proj", "bits": 16}]},
            0.11,
        ),
        ("llama", DEEP, PACKED | BEST, 1.4),
        ("qwen2", DEEP, PACKED | {"train.method": "none", "quant.symmetric": False}, 1.6),
        ("llama", DEEP, PACKED | {"train.method": "none", "ptq.method": "rtn"}, 1.9),
    ],
    ids=str,
)
def test_the_file_fills_its_budget(project_of, family, sizes, changes, mb, keep_last_state):
    project = project_of(family, **sizes).run(changes | {"quant.max_mb": mb}, "export")
    assert 0.99e6 * mb <= file_bytes(project) <= 1e6 * mb
    (export,) = project.metrics("export").values()
    assert (export["max_weight_error"], export["widened_layers"]) == (0, 0)
    entries = layer_entries(project.artifact("ptq"))
    assert ("model.embed_tokens" in entries) == (changes["export.formats"] == ["gguf"])
    if "model.embed_tokens" not in entries:
        assert len({entries[f"model.layers.1.self_attn.{n}_proj"].scheme for n in "qkv"}) == 1


@pytest.mark.parametrize("changes", [BEST, PTQ], ids=["trained", "ptq"])
def test_the_report_shows_what_a_budget_allocated(project, changes):
    entries = layer_entries(project.run(GGUF | changes | {"quant.max_mb": 0.075}).artifact("ptq"))
    name, entry = next(iter(entries.items()))
    share = entry.cost / sum(own.cost for own in entries.values())
    cells = name, entry.scheme.label, f"{entry.scheme.nbytes(*entry.shape):,}", f"{share:.2%}"
    assert "</td><td>".join(cells) in project.artifact("report/index.html").read_text()


@pytest.mark.parametrize("export", [GGUF, PACKED], ids=["gguf", "compressed-tensors"])
def test_a_budget_that_cannot_be_met_is_refused_with_the_least_that_can(project_of, export):
    project, settings = project_of(**WIDE), export | {"train.method": "none"}
    with pytest.raises(BitfoldError, match=r"takes at least [\d.]+ MB") as refusal:
        project.run(settings | {"quant.max_mb": 0.05}, "resolve")
    least = float(re.findall(r"([\d.]+) MB", str(refusal.value))[0])
    assert file_bytes(project.run(settings | {"quant.max_mb": least}, "export")) <= 1e6 * least
    with pytest.raises(BitfoldError, match="takes at least"):
        project.run(settings | {"quant.max_mb": round(least - 0.01, 2)}, "resolve")


def test_a_budget_beyond_the_widest_types_says_so(project, capsys):
    project.run(GGUF | PTQ | {"quant.max_mb": 5}, "ptq")
    assert "cannot be filled: the widest types take 0.1" in capsys.readouterr().err
    assert project.metrics("ptq")["layers_by_type"] == {"Q8_0": 15}


def test_a_budget_beats_one_type_of_the_same_size(project):
    def kl(quant):
        settings = {"quant": quant, "calibrate.samples": 64, "perplexity.max_windows": 50}
        return project.run(GGUF | PTQ | settings, "export").metrics("perplexity")["kl"]

    plain = kl({"type": "Q5_0", "layers": [{"match": "embeddings"}]})
    assert kl({"max_mb": file_bytes(project) / 1e6}) < 0.95 * plain


@pytest.mark.parametrize("changes", [BEST, PTQ], ids=["calibrate", "ptq"])
def test_another_size_reuses_the_statistics_to_the_same_bytes(new_project, changes, monkeypatch):
    def file(project, mb, **more):
        project.run(GGUF | changes | {"quant.max_mb": mb} | more, "export")
        return project.artifact("export/gguf/model.gguf").read_bytes()

    def counting(backward, *arguments, original=BackwardPass._predictions):
        gathered.append(backward)
        return original(backward, *arguments)

    fresh, project, gathered = file(new_project(name="fresh"), 0.08), new_project(), []
    monkeypatch.setattr(BackwardPass, "_predictions", counting)
    file(project, 0.09)
    with monkeypatch.context() as patch:
        patch.setattr(allocate, "sample_costs", None)
        assert (file(project, 0.08), len(gathered)) == (fresh, 1)
    damaged = min(project.workspace.state.glob("statistics/*/curvatures-*/*"))
    damaged.write_bytes(damaged.read_bytes()[:-9])
    file(project, 0.085)
    file(project, 0.085, seed=1)
    assert (len(gathered), len([*project.workspace.state.glob("statistics/*/")])) == (3, 1)


@pytest.mark.parametrize("idle", [PTQ, {"calibrate.init": "guided", "train.steps": 0}], ids=str)
def test_where_nothing_trains_a_size_or_a_format_reruns_only_ptq(project, idle, monkeypatch):
    project.run(idle, "ptq")
    assert project.metrics("ptq")["layers"] == 14
    assert not project.artifact("calibrate/tensors.safetensors").exists()
    monkeypatch.setattr(BackwardPass, "_predictions", None)
    for changes in {"quant.max_mb": 0.1}, GGUF | {"quant.max_mb": 0.08}, {"quant.bits": 2}:
        assert project.run(idle | changes, "ptq").ran == ["resolve", "ptq"]


def test_ptq_measures_again_if_the_statistics_are_gone(project):
    changes, file = PTQ | {"quant.max_mb": 0.1}, project.artifact("ptq/tensors.safetensors")
    project.run(changes, "ptq")
    expected = file.read_bytes()
    project.run(PTQ, "ptq")
    shutil.rmtree(project.workspace.state / "statistics")
    project.workspace.forget_finished()
    assert project.run(changes, "ptq").ran == ["resolve", "ptq"]
    assert file.read_bytes() == expected


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"export.formats": ["dense", "gguf"]}, "must be compressed-tensors or gguf"),
        ("llama", {"export.formats": []}, "must be compressed-tensors or gguf"),
        (
            "llama",
            {"export.formats": ["gguf", "compressed-tensors"]},
            "compressed-tensors lacks them",
        ),
        ("llama", {"quant.type": "Q4_0"}, "cannot go with quant.type"),
        ("llama", {"quant.layers": [{"match": "*_proj", "bits": 3}]}, "nothing to allocate"),
        ("gpt2", {}, "would break quant.max_mb"),
        ("gpt2", GGUF, "lacks gpt2"),
    ],
)
def test_a_size_that_means_nothing_is_refused(new_project, family, changes, message):
    with pytest.raises(BitfoldError, match=message):
        new_project(family).run({"quant.max_mb": 1} | changes, "resolve")


def test_a_budget_is_kept_and_beats_the_uniform_widths_beside_it(project, tmp_path):
    def kl(**quant):
        return kl_after({"quant": quant, "ptq.method": "gptq"}, samples=32)

    assert kl(bits=3) * kl(bits=4) > kl(target_bits=3.5) ** 2
    settings = {"quant": {"target_bits": 3.5, "layers": [{"match": "0.*.k_proj", "bits": 8}]}}
    sizes = project.run(settings, "export").metrics("ptq")
    assert 3.4 < sizes["bits_per_weight"] - 16 / 32 <= 3.5
    assert sizes["layers_by_bits"]["8"] == 1
    assert project.metrics("export")["compressed_tensors"]["max_weight_error"] == 0

    earlier = {"train.start_from": str(project.artifact("").rename(tmp_path / "earlier"))}
    project.run(settings | earlier, "resolve")
    with pytest.raises(BitfoldError, match="another quant"):
        project.run(settings | earlier | {"quant.target_bits": 3.0}, "resolve")


@pytest.mark.parametrize(
    ("family", "quant", "message"),
    [
        ("llama", {"target_bits": 7}, "less than or equal to 6"),
        ("llama", {"layers": [{"match": "mlp", "bits": 8}]}, "at least 6.000"),
        ("llama", {"layers": [{"match": "*_proj", "bits": 3}]}, "nothing to allocate"),
        ("llama", {"layers": [{"match": "head", "group_size": None}]}, "needs its own bits"),
        ("gpt2", {}, "packs only one width"),
    ],
)
def test_a_budget_that_cannot_be_kept_is_refused(new_project, family, quant, message):
    with pytest.raises(BitfoldError, match=message):
        new_project(family).run({"quant": {"target_bits": 3.5} | quant}, "resolve")
