"""Lazy layers against stock ones, and the estimate that comes before a run."""

import re

import pytest
import torch
from transformers import AutoModelForCausalLM

from bitfold.config.jobs import ModelRef
from bitfold.devices import Hardware
from bitfold.errors import BitfoldError
from bitfold.models import lazy
from bitfold.models.experts import split_experts
from bitfold.models.graph import Weights, block_layers, is_tied, name_of, sample_logits
from bitfold.models.load import load_folder, open_model
from tests.running import trained
from tests.tiny import FAMILIES, make_model, make_tokenizer


def assert_opens_as_stock(folder):
    ref = ModelRef(name=str(folder), revision=None, fingerprint="")
    opened, stock = open_model(ref), split_experts(load_folder(folder, False))
    torch.testing.assert_close(dict(Weights(opened)), dict(stock.state_dict()), atol=0, rtol=0)
    assert sample_logits(opened).equal(sample_logits(stock))
    assert is_tied(opened) == is_tied(stock)
    ours, theirs = (model.generation_config.to_diff_dict() for model in (opened, stock))
    assert ours.items() >= theirs.items()
    outer = set() if is_tied(stock) else {name_of(stock, stock.get_input_embeddings())}
    assert lazy.lazy_layers(opened).keys() == block_layers(stock).keys() | outer
    assert sample_logits(lazy.materialize(opened)).equal(sample_logits(stock))
    assert opened.state_dict().keys() == stock.state_dict().keys()


@pytest.mark.parametrize("family", [*FAMILIES, "falcon", "gemma3"])
def test_an_opened_model_is_the_stock_one_without_its_blocks_in_memory(model_folder, family):
    assert_opens_as_stock(model_folder(family))


def test_shards_and_files_without_the_models_prefix_open_too(tmp_path):
    make_model("gpt2").transformer.save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_opens_as_stock(tmp_path)


def test_no_stage_needs_the_whole_model_in_float32(new_project, monkeypatch):
    changes = {"lm_eval.tasks": ["last_word"], "export.formats": ["compressed-tensors", "bitfold"]}
    roomy = new_project(name="a").run(changes)
    widened, materialize = [], lazy.materialize

    def counting(model, **options):
        widened.extend(lazy.lazy_layers(model))
        return materialize(model, **options)

    monkeypatch.setattr(lazy, "SHARE_FOR_WEIGHTS", 0)
    for module in ("models.lazy", "methods.prepared"):
        monkeypatch.setattr(f"bitfold.{module}.materialize", counting)
    monkeypatch.setattr("bitfold.models.load.load_folder", None)
    tight = new_project(name="b").run(changes)
    assert not widened
    for stage in ("baseline", "train", "perplexity", "lm_eval", "export"):
        assert tight.metrics(stage) == roomy.metrics(stage)


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5"])
@pytest.mark.parametrize("method", ["lora", "sparse"])
def test_frozen_weights_stay_in_16_bits_and_train_as_their_float32_copies(
    new_project, tmp_path, family, method
):
    def run(dtype):
        make_model(family).bfloat16().to(getattr(torch, dtype)).save_pretrained(tmp_path / dtype)
        make_tokenizer().save_pretrained(tmp_path / dtype)
        project = new_project(name=f"{dtype} run")
        # Stock GPT-2 sums in another order, and Adam makes a whole step of noise near its epsilon.
        train = {"method": method, "loss": "ce", "eps": 1e-5}
        changes = {"model.name": str(tmp_path / dtype), "train": train}
        return trained(project, changes), project.timing("train")["model_bytes"]

    (narrow, held), (wide, held_wide) = run("bfloat16"), run("float32")
    torch.testing.assert_close(narrow, wide, atol=1e-5, rtol=0)
    assert held_wide - held == 2 * sum(
        own.weight.numel() for own in block_layers(make_model(family)).values()
    )


def test_evaluation_widens_a_model_only_within_the_memory_that_is_allowed(model_folder):
    def widened(memory_gb):
        ref = ModelRef(name=str(model_folder("llama")), revision=None, fingerprint="")
        model = lazy.to_device(open_model(ref), torch.device("cpu"), memory_gb=memory_gb)
        return {torch.is_tensor(own.source) for own in lazy.lazy_layers(model).values()}

    assert (widened(None), widened(0.01)) == ({True}, {False})


def test_the_export_is_checked_against_what_a_plain_load_gives(project):
    folder = project.run(until="export").artifact("export/compressed-tensors")
    # Were it gone, the check would quietly unpack every layer at once.
    assert hasattr(AutoModelForCausalLM.from_pretrained(folder), "ct_decompress_hook")


LARGE_BATCH = {"data.seq_len": 512, "train": {"method": "full", "batch_size": 1024}}


@pytest.mark.parametrize("resource", ["memory_gb", "gpu_gb"])
def test_a_run_that_cannot_fit_is_refused_with_settings_that_do(project, resource, monkeypatch):
    monkeypatch.setattr("bitfold.run.stages.resolve.hardware", lambda *_: Hardware("cpu", 0, False))
    changes = LARGE_BATCH | {"resources": {resource: 1.5}}
    with pytest.raises(BitfoldError, match=r"train needs about .* and there are 1\.5") as refusal:
        project.run(changes, "resolve")
    advice = re.search(r"would fit with (.*)\.", str(refusal.value))[1]
    assert advice == "train.batch_size: 1, train.grad_accum: 1024"
    project.run(changes | {"train.batch_size": 1, "train.grad_accum": 1024}, "resolve")


def test_the_disk_estimate_covers_what_a_run_writes(project):
    project.run({"train.method": "qat", "export.formats": ["dense"]}, "export")
    written = sum(f.stat().st_size for f in project.artifact("").rglob("*.safetensors"))
    changes = {"train.method": "qat", "export.formats": ["dense"]}
    with pytest.raises(BitfoldError, match=r"GB of disk, and there are"):
        project.run(changes | {"resources.disk_gb": 2 * written / 1e9}, "resolve")
    project.run(changes | {"resources.disk_gb": 10 * written / 1e9}, "resolve")
    with pytest.raises(BitfoldError, match="No setting makes this model fit"):
        project.run({"resources.memory_gb": 0.1}, "resolve")
