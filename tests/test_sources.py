"""Every tensor and setting of the source is quantized, carried over, or the cause of a refusal."""

import os
import random
import re
import shutil
from contextlib import chdir

import gguf
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

import bitfold
import bitfold.run.quantize
from bitfold.commands.main import main
from bitfold.config.reading import nested
from bitfold.errors import BitfoldError
from bitfold.export.gguf.read import GgufFile
from bitfold.files import hash_file, read_json, write_json, write_json_lines
from bitfold.models.load import load_folder
from bitfold.store import Store
from tests.test_gguf import completion, needs_llama_cpp
from tests.tiny import CHAT_TEMPLATE, VOCABULARY, corpus, make_model, make_tokenizer, save_model

NEAREST = {"train.method": "none", "ptq.method": "rtn"}
FOLDERS = ["compressed-tensors", "dense", "bitfold"]
DOWN = "model.layers.1.mlp.down_proj.weight"


def tensors_of(folder):
    return {key: own.clone() for key, own in load_file(folder / "model.safetensors").items()}


def rewrite(folder, tensors):
    """Replace or add tensors, and drop those that are None."""
    kept = {key: own for key, own in (tensors_of(folder) | tensors).items() if own is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})


def same_bits(first, second):
    return first.dtype == second.dtype and first.view(torch.uint8).equal(second.view(torch.uint8))


@pytest.fixture
def source(tmp_path, model_folder, project):
    folder = shutil.copytree(model_folder("llama"), tmp_path / "source")
    project.settings["model.name"] = str(folder)
    return folder


def family_source(project, tmp_path, family, **overrides):
    folder = save_model(tmp_path / "source", family, **overrides)
    project.settings["model.name"] = str(folder)
    return folder


# The source changes under a run.


@pytest.mark.parametrize("restored", [False, True], ids=["changed", "changed and restored"])
def test_weights_that_change_during_a_stage_fail_it_and_poison_nothing(
    new_project, project, source, restored
):
    file, put = source / "model.safetensors", Store.put
    original = file.read_bytes()

    def trainer_saves(store, key, value):
        is_block = store.folder.name.startswith("solved")
        if is_block and key == 1 and restored:
            (source / "back").write_bytes(original)
            (source / "back").replace(file)
        put(store, key, value)
        if is_block and key == 0:
            rewrite(source, {DOWN: torch.ones(64, 128, dtype=torch.bfloat16)})

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Store, "put", trainer_saves)
        with pytest.raises(BitfoldError, match=r"source changed.*model\.safetensors"):
            project.run(until="calibrate")
    # DVC caches only the outputs of a stage that succeeds.
    assert not project.artifact("calibrate").exists()
    file.write_bytes(original)
    results = (own.run(until="calibrate") for own in (project, new_project(name="undisturbed")))
    assert len({hash_file(own.artifact("calibrate/tensors.safetensors")) for own in results}) == 1


@pytest.mark.parametrize("changed", ["weights", "config", "data"])
def test_an_input_that_changes_between_stages_fails_the_run(
    source, tmp_path, small, monkeypatch, changed
):
    text = tmp_path / "text.jsonl"
    write_json_lines(text, ({"text": row} for row in corpus()))
    change = {
        "weights": lambda: rewrite(source, {DOWN: tensors_of(source)[DOWN] * 2}),
        "config": lambda: write_json(
            source / "config.json", read_json(source / "config.json") | {"rms_norm_eps": 0.1}
        ),
        "data": lambda: write_json_lines(text, ({"text": row} for row in corpus()[1:])),
    }[changed]

    def run_stage(name, workspace, original=bitfold.run.quantize.run_stage):
        if name == "tokenize":
            change()
        original(name, workspace)

    monkeypatch.setattr("bitfold.run.quantize.run_stage", run_stage)
    params = nested(small() | {"model.name": str(source), "data.train": str(text)})
    with pytest.raises(BitfoldError, match="source changed"):
        bitfold.quantize(source, tmp_path / "out", params)
    assert not (tmp_path / "out").exists()


def test_a_log_that_grows_beside_the_weights_is_no_change(project, source, monkeypatch):
    def put(*arguments, original=Store.put):
        with (source / "run.log").open("a") as log:
            log.write("a block is done\n")
        original(*arguments)

    monkeypatch.setattr(Store, "put", put)
    assert project.run(until="calibrate").metrics("calibrate")["layers"] == 14


# Tensors that the config does not ask for.


def test_more_layers_than_the_config_has_are_refused(project, tmp_path):
    folder = family_source(project, tmp_path, "llama", num_hidden_layers=3)
    write_json(folder / "config.json", read_json(folder / "config.json") | {"num_hidden_layers": 2})
    with pytest.raises(BitfoldError, match=r"holds model\.layers\.2\..*no place"):
        project.run(until="resolve")


@pytest.mark.parametrize("pickled", [False, True], ids=["safetensors", "bin"])
def test_a_bias_that_the_config_lacks_is_refused(project, source, pickled):
    rewrite(source, {"model.layers.0.self_attn.q_proj.bias": torch.ones(64)})
    if pickled:
        torch.save(tensors_of(source), source / "pytorch_model.bin")
        (source / "model.safetensors").unlink()
    with pytest.raises(BitfoldError, match=r"holds model\.layers\.0\.self_attn\.q_proj\.bias"):
        project.run(until="resolve")


def test_the_constants_of_older_files_are_no_obstacle(project, source):
    rewrite(source, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)})
    project.run(NEAREST | {"export.formats": ["gguf"]}, "export")
    assert project.metrics("export")["gguf"]["max_weight_error"] == 0


@pytest.mark.parametrize(
    ("family", "prefix"), [("qwen3_5", "mtp.layers.0"), ("glm4_moe", "model.layers.2")]
)
def test_draft_layers_are_carried_over_and_ignored(project, tmp_path, family, prefix):
    source = family_source(project, tmp_path, family)
    write_json(
        source / "config.json", read_json(source / "config.json") | {"num_nextn_predict_layers": 1}
    )
    drafts = {
        f"{prefix}.self_attn.q_proj.weight": torch.randn(64, 64).bfloat16(),
        f"{prefix}.mlp.experts.0.up_proj.weight": torch.randn(32, 64).bfloat16(),
        f"{prefix}.input_layernorm.weight": torch.randn(64),
    }
    rewrite(source, drafts)
    project.run(NEAREST | {"export.formats": FOLDERS}, "export")
    bitfold.load(project.artifact("export/bitfold")).export(tmp_path / "again", "dense")
    for folder in (*(project.artifact(f"export/{n}") for n in FOLDERS[:2]), tmp_path / "again"):
        assert all(same_bits(tensors_of(folder)[key], own) for key, own in drafts.items())
    config = read_json(project.artifact("export/compressed-tensors/config.json"))
    matrices = {key.removesuffix(".weight") for key, own in drafts.items() if own.ndim == 2}
    assert matrices <= set(config["quantization_config"]["ignore"])


def test_draft_layers_count_towards_a_size_and_a_gguf_says_that_it_lacks_them(project, source):
    rewrite(source, {"mtp.fc.weight": torch.randn(256, 64).bfloat16()})
    project.run(NEAREST | {"quant.max_mb": 0.14}, "export")
    assert project.metrics("export")["compressed_tensors"]["bytes"] <= 140_000
    assert "mtp.fc.weight" in tensors_of(project.artifact("export/compressed-tensors"))
    project.run(NEAREST | {"export.formats": ["gguf"]}, "export")
    assert "It lacks mtp.fc, which" in project.artifact("export/gguf/README.md").read_text()


def test_a_head_of_its_own_ships_untied_whatever_the_config_says(project, source):
    rewrite(source, {"lm_head.weight": (head := torch.randn(VOCABULARY, 64).bfloat16())})
    folder = project.run(NEAREST, "export").artifact("export/compressed-tensors")
    assert tensors_of(folder)["lm_head.weight"].equal(head)
    assert read_json(folder / "config.json")["tie_word_embeddings"] is False


# Families.


@needs_llama_cpp
@pytest.mark.parametrize("family", ["idefics3", "smolvlm"])
def test_a_vision_models_gguf_has_its_whole_text_model(project, tmp_path, family):
    source = family_source(project, tmp_path, family)
    file = project.run(NEAREST | {"quant.bits": 16, "export.formats": ["gguf"]}, "export").artifact(
        "export/gguf/model.gguf"
    )
    assert len(gguf.GGUFReader(file).tensors) == 2 * 9 + 3
    assert "holds only the text model" in file.with_name("README.md").read_text()
    tokenizer = tf.AutoTokenizer.from_pretrained(source)
    ids = tokenizer("The value of", return_tensors="pt")["input_ids"]
    said = load_folder(source, False)(ids).logits[0, -1].argmax()
    assert completion(file, "The value of", 1).strip() == tokenizer.decode([*ids[0], said]).strip()


def test_a_template_and_sampling_settings_are_found_wherever_the_source_keeps_them(project, source):
    (source / "chat_template.jinja").unlink()
    (source / "generation_config.json").unlink()
    write_json(source / "chat_template.json", {"chat_template": CHAT_TEMPLATE})
    write_json(source / "config.json", read_json(source / "config.json") | {"temperature": 0.25})
    project.run(NEAREST | {"export.formats": ["gguf", "dense"]}, "export")
    file = GgufFile(project.artifact("export/gguf/model.gguf"))
    assert file.get("tokenizer.chat_template") == CHAT_TEMPLATE
    assert "temperature 0.25" in project.artifact("export/gguf/Modelfile").read_text()
    assert read_json(project.artifact("export/dense/generation_config.json"))["temperature"] == 0.25


def test_a_token_past_the_embeddings_fails_only_text_that_holds_it(project, tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<image_soft_token>"], special_tokens=True)
    source = family_source(project, tmp_path, "gemma3_text", tokenizer=tokenizer)
    project.run(NEAREST | {"export.formats": ["gguf", "compressed-tensors"]})
    scored = bitfold.evaluate(source, project.artifact("export/gguf"), nested(WINDOW))
    assert 0 < scored["kl"] < 1
    with (
        chdir(project.folder),
        pytest.raises(SystemExit, match="token 384, which the model has no"),
    ):
        main(["generate", "See <image_soft_token>"])
    write_json_lines(tmp_path / "a.jsonl", [{"text": corpus()[0]}, {"text": "<image_soft_token>"}])
    with pytest.raises(BitfoldError, match=r"a\.jsonl, line 2 holds <image_soft_token>"):
        project.run({"data.train": str(tmp_path / "a.jsonl")}, "tokenize")


WINDOW = {"perplexity": {"seq_len": 32, "max_windows": 2}}


def test_llama_4s_experts_are_quantized_and_its_routers_are_not(project, tmp_path):
    source = family_source(project, tmp_path, "llama4_text")
    project.run({"calibrate.init": "guided", "export.formats": FOLDERS}, "export")
    folder, router = project.artifact("export/compressed-tensors"), "model.layers.0.feed_forward"
    before, after = tensors_of(source), tensors_of(folder)
    assert same_bits(after[f"{router}.router.weight"], before[f"{router}.router.weight"])
    assert f"{router}.experts.3.down_proj.weight_packed" in after
    ids = torch.arange(3, 40)[None]
    original, packed, dense = (
        load_folder(own, False)(ids).logits
        for own in (source, folder, project.artifact("export/dense"))
    )
    torch.testing.assert_close(packed, dense, atol=1e-4, rtol=0)
    assert (packed - original).norm() < 0.5 * original.norm()


@pytest.mark.parametrize("quant", [{"type": "MXFP4"}, {"bits": 4}], ids=str)
def test_a_float32_routing_bias_ships_bit_for_bit(project, tmp_path, quant):
    source = family_source(project, tmp_path, "glm4_moe")
    key, bias = "model.layers.1.mlp.gate.e_score_correction_bias", [7.001, 7.004, 7.007, 7.010]
    rewrite(source, {key: torch.tensor(bias)})
    changes = {"train.method": "lora", "ptq.method": "rtn", "quant": quant, "quant.group_size": 32}
    folder = project.run(changes, "export").artifact("export/compressed-tensors")
    assert same_bits(tensors_of(folder)[key], torch.tensor(bias))
    assert read_json(folder / "config.json")["dtype"] == "bfloat16"


# Values.


@pytest.mark.parametrize("solver", ["rtn", "guided"])
def test_a_weight_past_float16_is_refused_or_left_in_float(project, source, solver):
    weight = tensors_of(source)[DOWN]
    weight[3, 5] = 1e6
    rewrite(source, {DOWN: weight})
    changes = NEAREST | {"ptq.method": solver, "export.formats": ["gguf"]}
    with pytest.raises(BitfoldError, match=r"layers\.1\.mlp\.down_proj: a weight is larger than"):
        project.run(changes, "resolve")
    project.run(changes | {"quant.layers": [{"match": "1.mlp", "bits": 16}]}, "export")
    stored = GgufFile(project.artifact("export/gguf/model.gguf")).whole("blk.1.ffn_down.weight")
    assert stored.equal(weight.float())


def test_a_weight_past_float16_is_refused_in_memory_too():
    model = make_model()
    model.get_parameter(DOWN).data[3, 5] = 1e6
    settings = {"data": {"seq_len": 16}, "calibrate": {"init": "rtn"}}
    with pytest.raises(BitfoldError, match="down_proj: a weight is larger than"):
        bitfold.prepare(model, make_tokenizer(), corpus(), settings)


@pytest.mark.parametrize("key", [DOWN, "model.norm.weight", "model.embed_tokens.weight"])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_value_that_is_not_finite_is_named_before_the_work(project, source, key, value):
    tensor = tensors_of(source)[key]
    tensor.view(-1)[-1] = value
    rewrite(source, {key: tensor})
    with pytest.raises(BitfoldError, match=f"NaN or infinity in {key}"):
        project.run(until="resolve")


@pytest.mark.parametrize("harm", [lambda file: os.truncate(file, 20_000), os.unlink])
def test_a_broken_shard_is_named_before_the_work(project, source, harm):
    (source / "model.safetensors").unlink()
    make_model().save_pretrained(source, max_shard_size="150KB")
    harm(shard := next(source.glob("model-00002-*")))
    with pytest.raises(BitfoldError, match=f"{shard.name} is missing, damaged or cut short"):
        project.run(until="resolve")


@pytest.mark.parametrize("name", ["model.gguf", "."])
def test_a_gguf_as_the_model_is_pointed_to_its_source(project, tmp_path, name):
    (tmp_path / "out").mkdir()
    for file in "model.gguf", "Modelfile":
        (tmp_path / "out" / file).write_text("GGUF")
    with pytest.raises(BitfoldError, match=r"start from the source's weights.*bitfold eval"):
        project.run({"model.name": str(tmp_path / "out" / name)}, "resolve")


# One tensor is added, dropped or retyped.

TYPES = torch.float32, torch.float16, torch.float64, torch.int32, torch.float8_e4m3fn


def mutation(seed, tensors):
    """A tensor's name, and its new value or None."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    key = rng.choice(sorted(tensors))
    tensor, kind = tensors[key], ("add", "drop", "retype", "retype")[seed // 3 % 4]
    if kind == "drop":
        return key, None
    if kind == "retype":  # With digits that bfloat16 lacks.
        noise = 1 + 1e-3 * torch.rand(tensor.shape, generator=generator, dtype=torch.float64)
        return key, (tensor.double() * noise).to(rng.choice(TYPES))
    names = [f"mtp.{key}", f"{key}_scale", key.replace("layers.", "layers.1"), key + "s"]
    names += [re.sub(r"experts\.\d", "experts.7", key), key.removeprefix("model.")]
    return rng.choice([name for name in names if name not in tensors]), tensor.clone()


def values_in(folder, export):
    """Every tensor of an export as its own reader gives it, in no order and under no name."""
    if export == "gguf":
        file = GgufFile(folder / "model.gguf")
        tensors = map(file.whole, file.tensors)
        return [part for tensor in tensors for part in (tensor if tensor.ndim == 3 else [tensor])]
    if export == "bitfold":
        bitfold.load(folder).export(folder := folder.with_name("unpacked"), "dense")
    stored = list(tensors_of(folder).values())
    model = load_folder(folder, False)
    model(torch.tensor([[1, 2]]))  # It unpacks its layers as it first runs.
    for tensor in model.state_dict().values():  # Experts are stacked, with gate and up together.
        stored += (
            [tensor] if tensor.ndim < 3 else [*tensor, *(h for e in tensor for h in e.chunk(2))]
        )
    return stored


@pytest.mark.parametrize("seed", range(36))
def test_an_export_holds_a_changed_tensor_or_is_refused_by_its_name(
    project, tmp_path, model_folder, seed
):
    family = ("llama", "qwen2", "mixtral")[seed % 3]
    source = shutil.copytree(model_folder(family), tmp_path / "source")
    key, value = mutation(seed, tensors_of(source))
    rewrite(source, {key: value})
    for export in [*FOLDERS, "gguf"]:
        changes = {"model.name": str(source), "quant.bits": 8, "export.formats": [export]}
        try:
            project.run(NEAREST | changes, "export")
        except BitfoldError as error:
            assert key in str(error) and not project.artifact(f"export/{export}").exists()
            continue
        assert value is not None, f"{export} made up {key}"
        if export == "gguf" and key.startswith("mtp."):  # llama.cpp drafts for none of these.
            assert "It lacks mtp." in project.artifact("export/gguf/README.md").read_text()
            continue
        is_quantized = re.match(r"model\.layers\..*(_proj|\.w\d)\.weight$", key)
        allowed = value.double().abs().max() / 200 if is_quantized else 0
        assert any(
            own.shape == value.shape and (own.double() - value.double()).abs().max() <= allowed
            for own in values_in(project.artifact(f"export/{export}"), export)
        ), f"{export} lacks {key}"
