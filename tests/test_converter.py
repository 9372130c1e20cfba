"""GGUF templates, against llama.cpp's converter and against llama.cpp's logits."""

import json
import re
import shutil
import subprocess
from copy import deepcopy
from dataclasses import replace

import gguf
import pytest
import torch
import transformers as tf
from PIL import Image
from safetensors.torch import load_file, save_file

import bitfold
from bitfold.commands.main import main
from bitfold.errors import BitfoldError
from bitfold.export.gguf.architectures import ARCHITECTURES
from bitfold.export.gguf.read import GgufFile
from bitfold.files import read_json, write_json
from tests import converter, tiny
from tests.converter import convert
from tests.test_gguf import CONTEXT, llama, llama_log_probabilities, logged, needs_llama_cpp
from tests.tiny import corpus, make_tokenizer

needs_converter = pytest.mark.skipif(
    not converter.FOLDER.is_dir(), reason="`make test-slow` fetches llama.cpp's converter"
)
pytestmark = [pytest.mark.slow, needs_llama_cpp, needs_converter]

WIDTH = 256  # so that the K types fit
WIDER = {
    **dict.fromkeys(("hidden_size", "n_embd", "intermediate_size", "moe_intermediate_size"), WIDTH),
    **dict.fromkeys(("shared_intermediate_size", "shared_expert_intermediate_size"), WIDTH),
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "intermediate_size_mlp"), WIDTH),
    **dict.fromkeys(("head_dim", "query_pre_attn_scalar", "v_head_dim"), 64),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 64),
    "global_head_dim": 128,
    "initializer_range": 0.05,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
YARN |= {"beta_fast": 32.0, "beta_slow": 1.0, "rope_theta": 1e4}
WITH_DRAFTS = {"full_attention_interval": 2, "mtp_num_hidden_layers": 1}
AS_PUBLISHED = {
    "gpt_oss": {"rope_parameters": YARN, "sliding_window": 8},
    "deepseek_v3": {
        "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
        "scoring_func": "sigmoid",
    },
    "gemma4_text": {"hidden_size_per_layer_input": WIDTH, "moe_intermediate_size": None},
    "gemma3_text": {"num_hidden_layers": 6},
    "gpt2": {"n_ctx": 1024},
    "mistral": {"sliding_window": None},
    "phi3": {"original_max_position_embeddings": 512},
    "qwen3_5": WITH_DRAFTS,
    "qwen3_5_moe": WITH_DRAFTS,
}
_LLAMA, _MIXTURE = tiny.FAMILIES["qwen2"][1], tiny.MORE_FAMILIES["qwen3_moe"][1]
# bitfold has no line of code for these.
UNNAMED = {
    "olmo2": (tf.Olmo2Config, _LLAMA),
    "smollm3": (tf.SmolLM3Config, _LLAMA | {"num_hidden_layers": 4}),
    "starcoder2": (tf.Starcoder2Config, _LLAMA),
    "olmoe": (tf.OlmoeConfig, _MIXTURE | {"num_key_value_heads": 4, "norm_topk_prob": False}),
    "qwen3_next": (
        tf.Qwen3NextConfig,
        tiny.MORE_FAMILIES["qwen3_5_moe"][1]["text_config"]
        | {"intermediate_size": 64, "full_attention_interval": 2},
    ),
}
IN_TABLE = [
    *("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe"),
    *("gemma3", "gemma4_text", "gemma4", "phi3", "granite", "granitemoe", "granitemoehybrid"),
    *("gpt_oss", "lfm2", "deepseek_v3"),
]
OUTSIDE = [*UNNAMED, "gpt2", "bloom", "glm4_moe"]
SOLVED = {
    "quant": {"type": "Q4_K", "layers": [{"match": "embeddings", "type": "Q6_K"}]},
    "ptq.method": "guided",
    "train.method": "none",
    "export.formats": ["gguf"],
}
ROUNDED = SOLVED | {"ptq.method": "rtn"}
FLOAT = {"quant.bits": 16, "train.method": "none", "export.formats": ["gguf"]}
IMAGES = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4], "image_seq_length": 4}


def save_wide(folder, family, **changes):
    kind, settings = deepcopy((tiny.FAMILIES | tiny.MORE_FAMILIES | UNNAMED)[family])
    text = settings.get("text_config", settings)
    text |= {key: WIDER[key] for key in text.keys() & WIDER.keys()}
    text |= AS_PUBLISHED.get(family, {}) | changes
    if "out_hidden_size" in (tower := settings.get("vision_config", {})):
        tower["out_hidden_size"] = WIDTH
    model = tiny.random_model(kind, settings)
    for name, buffer in model.named_buffers():  # such as DeepSeek's biases of the routes
        if re.search("correction|scalar|std_", name):
            buffer += 0.1 * torch.rand_like(buffer)
    model.bfloat16().save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    if family.startswith("qwen"):  # transformers gives it Qwen's splitting.
        tf.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    if family == "granitemoehybrid":
        config = read_json(folder / "config.json") | {"layer_types": ["attention"] * 2}
        write_json(folder / "config.json", config)
    if tower:
        write_json(folder / "preprocessor_config.json", IMAGES)
    if text.get("mtp_num_hidden_layers"):
        add_draft_layer(folder / "model.safetensors")
    return folder


def add_draft_layer(file):
    tensors, last = load_file(file), "model.language_model.layers.1."
    shapes = {k.replace(last, "layers.0."): t.shape for k, t in tensors.items() if last in k}
    norms = "norm.weight", "pre_fc_norm_embedding.weight", "pre_fc_norm_hidden.weight"
    shapes |= dict.fromkeys(norms, (WIDTH,)) | {"fc.weight": (WIDTH, 2 * WIDTH)}
    drafts = {f"mtp.{key}": 0.05 * torch.randn(shape).bfloat16() for key, shape in shapes.items()}
    save_file(tensors | drafts, file.with_suffix(".new"), {"format": "pt"})
    file.with_suffix(".new").replace(file)


@pytest.fixture(scope="session")
def converted(tmp_path_factory):
    """A family's folder, and the converter's file of it."""
    made = {}

    def get(family):
        if family not in made:
            folder = save_wide(tmp_path_factory.mktemp(family) / "Tiny-Model", family)
            made[family] = folder, convert(folder, folder.with_name("float.gguf"))
        return made[family]

    return get


def exported(project, folder, changes, name="model.gguf"):
    project.run(changes | {"model.name": str(folder)}, "export")
    return project.artifact(f"export/gguf/{name}")


def keys_of(path):
    fields = gguf.GGUFReader(path).fields.items()
    keys = {key: (f.contents(), f.types) for key, f in fields if not key.startswith("GGUF.")}
    for key, (value, _) in keys.items():  # llama.cpp takes one count, or one for each block.
        if key.endswith("head_count_kv") and isinstance(value, list) and len({*value}) == 1:
            keys[key] = value[0], [gguf.GGUFValueType.UINT32]
    return keys


def tensors_of(path):
    tensors = gguf.GGUFReader(path).tensors
    return {t.name: (t.tensor_type.name, list(t.shape), t.data.tobytes()) for t in tensors}


def differing(ours, theirs):
    return sorted(key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key))


# The converter leaves these out where llama.cpp can work them out. The logits test their values.
IMPLIED = re.compile(r"vocab_size|dimension_count$|\.(key|value)_length$|add_eos_token")
# It writes these for models that do not use them, and Gemma 4's not for one that needs it to be 0.
UNUSED = {
    "gemma4_text": ["final_logit_softcapping"],
    "phi3": ["attention.sliding_window"],
    "granitemoehybrid": ["ssm.", "expert_", "rope.scaling.finetuned"],
}


def assert_is_the_converters(file, theirs, unused=(), with_tokenizer=False):
    ours, stated = keys_of(file), keys_of(theirs)
    skipped = *unused, "general.file_type", *(() if with_tokenizer else ("tokenizer.",))
    assert not {
        key: (ours.get(key), stated.get(key))
        for key in differing(ours, stated)
        if not any(part in key for part in skipped) and (key in stated or not IMPLIED.search(key))
    }
    ours, theirs = GgufFile(file), GgufFile(theirs)
    assert ours.tensors.keys() == theirs.tensors.keys()
    for name in theirs.tensors:
        values, expected = ours.whole(name), theirs.whole(name)
        assert values.squeeze().shape == expected.squeeze().shape, name
        if ours.kind(name) == "Q5_0":  # a draft layer's
            assert name.startswith("blk.2.")
            assert (values - expected).norm() < 0.06 * expected.norm()
        elif name == "mm.input_projection.weight":  # which the converter may round to float16
            assert values.to(torch.half).equal(expected.half())
        else:
            assert values.squeeze().equal(expected.squeeze()), name
            assert ours.kind(name) == theirs.kind(name), name


def in_float32(file, folder):
    """Beside any narrower weights, llama.cpp rounds the activations too."""
    llama("llama-quantize", "--allow-requantize", file, folder / "unpacked.gguf", "F32", 1)
    unpacked = GgufFile(folder / "unpacked.gguf")  # which leaves some in 16 bits
    writer = gguf.GGUFWriter(folder / "f32.gguf", unpacked.architecture)
    writer.kv_data[0] |= unpacked.keys()
    for name in unpacked.tensors:
        writer.add_tensor(name, unpacked.whole(name).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / "f32.gguf"


def assert_llama_cpp_agrees(project, file, tmp_path):
    (text := tmp_path / "text").write_text(corpus()[0])
    windows, theirs = llama_log_probabilities(in_float32(file, tmp_path), text)
    model = project.final_model()
    if GgufFile(file).get("tokenizer.ggml.add_bos_token"):
        windows[:, 0] = model.config.get_text_config().bos_token_id
    with torch.no_grad():
        logits = model(windows, use_cache=False).logits
    ours = logits[:, CONTEXT // 2 : -1].log_softmax(-1).flatten(0, 1)
    assert (ours - theirs).abs().amax(1).quantile(0.9) < 0.01
    assert (ours - llama_log_probabilities(file, text)[1]).abs().median() < 0.05
    assert project.metrics("ptq")["equalized_layers"] > 0
    assert "Q4_K" in {kind for kind, _, _ in tensors_of(file).values()}


def scored(folder, file, small, **export):
    settings = {"data": {"test": small()["data"]["test"]}, "perplexity": small()["perplexity"]}
    return bitfold.evaluate(folder, file, settings | {"export": export})["kl"]


def test_every_row_of_the_table_is_tested():
    kinds = ((tiny.FAMILIES | tiny.MORE_FAMILIES)[family] for family in IN_TABLE)
    configs = (kind(**deepcopy(settings)).get_text_config() for kind, settings in kinds)
    assert {config.model_type for config in configs} == ARCHITECTURES.keys()


@pytest.mark.parametrize("family", IN_TABLE)
def test_a_family_in_the_table(project, converted, small, tmp_path, family):
    folder, theirs = converted(family)
    assert_is_the_converters(exported(project, folder, FLOAT), theirs, UNUSED.get(family, ()))
    assert scored(folder, theirs, small) < 1e-6

    file = exported(project, folder, SOLVED)
    assert_llama_cpp_agrees(project, file, tmp_path)
    assert scored(folder, file, small) == pytest.approx(project.metrics("perplexity")["kl"], 1e-3)
    by_table = tensors_of(file)
    by_file = tensors_of(exported(project, folder, SOLVED | {"export.gguf_from": str(theirs)}))
    assert [name for name in differing(by_table, by_file) if "ffn_gate_inp_shexp" not in name] == []


@pytest.mark.parametrize("family", OUTSIDE)
def test_a_family_outside_the_table(project, converted, small, tmp_path, family):
    folder, theirs = converted(family)
    command = f"python convert_hf_to_gguf.py {folder} --outtype auto --outfile float.gguf"
    with pytest.raises(BitfoldError, match=f"lacks {family}.*--gguf-from.*{re.escape(command)}"):
        exported(project, folder, SOLVED)
    file = exported(project, folder, SOLVED | {"export.gguf_from": str(theirs)})
    assert_llama_cpp_agrees(project, file, tmp_path)
    # Its config counts a draft layer that it lacks.
    mended = ["glm4moe.block_count", "glm4moe.nextn_predict_layers"] * (family == "glm4_moe")
    assert differing(keys_of(file), keys_of(theirs)) == ["general.file_type", *mended]
    found = scored(folder, file, small, gguf_from=str(theirs))
    assert found == pytest.approx(project.metrics("perplexity")["kl"], 1e-3)


def test_a_wrong_order_of_rows_fails_the_comparison(project, converted, monkeypatch):
    plain = replace(ARCHITECTURES["llama"], arrange=ARCHITECTURES["qwen2"].arrange)
    monkeypatch.setitem(ARCHITECTURES, "llama", plain)
    folder, theirs = converted("llama")
    with pytest.raises(AssertionError, match=r"attn_[qk]\.weight"):
        assert_is_the_converters(exported(project, folder, FLOAT), theirs)


@pytest.mark.parametrize(
    ("family", "from_file", "name", "kinds", "note"),
    [
        ("qwen3_5", False, "blk.0.ssm_out", "32", "reorders the columns of .*out_proj"),
        ("qwen3_5", True, "blk.0.ssm_out", "32", "reorders the columns of .*out_proj"),
        ("deepseek_v3", False, "blk.0.attn_v_b", "BF16", "transposes .*kv_b_proj, so these stay"),
        ("gemma4_text", False, "per_layer_token_embd", "256", None),
    ],
)
def test_a_size_is_met_with_safe_types(project, converted, family, from_file, name, kinds, note):
    folder, theirs = converted(family)
    mb = round(0.3 * theirs.stat().st_size / 1e6, 2)
    sized = {"model.name": str(folder), "quant": {"max_mb": mb, "group_size": 64}}
    project.run(ROUNDED | sized | {"export.gguf_from": str(theirs) if from_file else None})
    file = project.artifact("export/gguf/model.gguf")
    assert 0.99 * mb <= file.stat().st_size / 1e6 <= mb
    kind = GgufFile(file).tensors[f"{name}.weight"].tensor_type
    assert kinds in (kind.name, str(gguf.GGML_QUANT_SIZES[kind][0]))
    if note:
        assert re.search(note, project.workspace.report_file.read_text())
        assert re.search(note, file.with_name("README.md").read_text().replace("\\", ""))
    assert str(theirs.parent) not in file.with_name("README.md").read_text()


def test_llama_cpp_drafts_with_the_layer_that_is_kept(project, converted):
    file = exported(project, converted("qwen3_5")[0], ROUNDED)
    asked = "-m", file, "-p", "The value of", "-n", 8, "--temp", 0, "-t", 1, "-c", 256, "-st"
    asked += "--spec-type", "draft-mtp", "--grammar", "root ::= [a-z]+", "-v"
    assert re.search(r"#gen drafts = +[1-9]", logged("#gen drafts", "llama-cli", *asked))


@pytest.mark.parametrize("variant", ["--fuse-gate-up-exps", "--no-mtp", "--outtype=f16"])
def test_other_forms_of_a_file_are_scored_and_matched(project, converted, small, tmp_path, variant):
    folder, _ = converted("qwen3_5_moe")
    other = convert(folder, tmp_path / "other.gguf", variant)
    assert scored(folder, other, small) < 1e-6
    file = exported(project, folder, ROUNDED | {"export.gguf_from": str(other)})
    assert tensors_of(file).keys() == tensors_of(other).keys()
    assert scored(folder, file, small) == pytest.approx(project.metrics("perplexity")["kl"], 1e-3)


def rewritten(folder, copy, change):
    shutil.copytree(folder, copy)
    tensors = {key: t.clone() for key, t in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    return copy


def test_equal_rows_and_norms_of_ones_find_their_places(project, converted, tmp_path):
    def flatten(tensors):
        for key, tensor in tensors.items():
            if "norm" in key:
                tensor.fill_(1)
            elif tensor.ndim == 2:
                tensor[5:9] = 0

    folder = rewritten(converted("mixtral")[0], tmp_path / "flat", flatten)
    by_table = tensors_of(exported(project, folder, SOLVED))
    theirs = convert(folder, tmp_path / "flat.gguf")
    by_file = tensors_of(exported(project, folder, SOLVED | {"export.gguf_from": str(theirs)}))
    assert by_table == by_file
    assert by_file["blk.0.attn_norm.weight"] != tensors_of(theirs)["blk.0.attn_norm.weight"]


def test_what_a_converter_rescales_is_copied_and_never_changed(project, converted, tmp_path):
    scaled = "model.layers.0.input_layernorm.weight", "model.layers.1.mlp.up_proj.weight"
    folder, _ = converted("qwen2")
    other = rewritten(folder, tmp_path / "other", lambda t: [t[key].mul_(2) for key in scaled])
    theirs = convert(other, tmp_path / "other.gguf")
    changes = SOLVED | {"export.gguf_from": str(theirs)}
    ours, weights = tensors_of(exported(project, folder, changes)), project.final_weights()
    for key, name in zip(scaled, ("blk.0.attn_norm.weight", "blk.1.ffn_up.weight"), strict=True):
        assert ours[name] == tensors_of(theirs)[name]
        assert weights[key].equal(load_file(folder / "model.safetensors")[key].float())
    assert ours["blk.1.attn_norm.weight"] != tensors_of(theirs)["blk.1.attn_norm.weight"]
    with pytest.raises(BitfoldError, match=r"input_layernorm\.weight must stay.*train\.also"):
        exported(project, folder, changes | {"train": {"method": "scales", "also": ["norms"]}})


def test_a_wrong_float_file_is_refused_before_the_work(project, converted, tmp_path):
    folder, theirs = converted("llama")
    query, norm = "model.layers.1.self_attn.q_proj.weight", "model.norm.weight"
    tuned = rewritten(folder, tmp_path / "tuned", lambda t: t[query][3, :2].add_(0.01))
    normed = rewritten(folder, tmp_path / "normed", lambda t: t[norm][:9].add_(0.02))
    llama("llama-quantize", theirs, tmp_path / "q8.gguf", "Q8_0", 1)
    (tmp_path / "cut.gguf").write_bytes(theirs.read_bytes()[:-999])
    for file, message in [
        (convert(tuned, tmp_path / "tuned.gguf"), f"values of {query}. It is a file of another"),
        (convert(normed, tmp_path / "normed.gguf"), f"values of {norm}"),
        (converted("qwen3")[1], "a file of another model"),
        (tmp_path / "q8.gguf", "already quantized, to Q8_0"),
        (tmp_path / "cut.gguf", "may be cut short"),
        (folder / "config.json", "cannot read"),
        (tmp_path / "none.gguf", ""),
    ]:
        changes = {"model.name": str(folder), "export.gguf_from": str(file)}
        with pytest.raises(BitfoldError, match=f"export.gguf_from: .*{file.name}.*{message}"):
            project.run(SOLVED | changes, "resolve")
    with pytest.raises(BitfoldError, match="gguf_from needs gguf in"):
        project.run({"export.gguf_from": str(theirs)}, "resolve")


def see(folder, tmp_path):
    """Run the card's command for an image."""
    Image.effect_noise((32, 32), 64).convert("RGB").save(folder / "photo.jpg")
    (command,) = re.findall("llama-mtmd-cli .*", (folder / "README.md").read_text())
    quickly = " -n 2 -t 1 -c 512 --jinja --no-warmup -v"
    done = subprocess.run(
        command + quickly, shell=True, cwd=folder, capture_output=True, timeout=120
    )
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    assert b"image decoded" in done.stdout + done.stderr


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "gemma4"])
def test_a_projector_is_the_converters_and_llama_cpp_runs_it(project, converted, tmp_path, family):
    folder, _ = converted(family)
    file = exported(project, folder, ROUNDED, "mmproj-model.gguf")

    def as_published(tensors):
        for key in [key for key in tensors if family == "gemma3" and "vision_tower" in key]:
            tensors[key.replace("tower.", "tower.vision_model.")] = tensors.pop(key)

    published = rewritten(folder, tmp_path / folder.name, as_published)
    theirs = convert(published, tmp_path / "mmproj.gguf", "--mmproj")
    # Only later converters write that key, and without it llama.cpp takes another activation.
    assert_is_the_converters(file, theirs, ["use_gelu"] * (family == "gemma4"))
    assert project.metrics("export")["gguf"]["bytes"] == file.with_name("model.gguf").stat().st_size
    see(file.parent, tmp_path)


def test_the_command_takes_a_float_file_and_a_projector(converted, small, tmp_path, capsys):
    folder, theirs = converted("qwen3_5")
    projector, out = convert(folder, tmp_path / "mmproj.gguf", "--mmproj"), tmp_path / "out"
    settings = (
        "perplexity={max_windows:1,chat:{answers:0}}",
        "lm_eval.tasks=[]",
        "calibrate.samples=2",
    )
    command = ["quantize", str(folder), "-o", str(out), *(f"-S{text}" for text in settings)]
    with pytest.raises(SystemExit, match=r"mmproj: .* is no projector"):
        main([*command, "--mmproj", str(theirs)])
    main([*command, "--gguf-from", str(theirs), "--mmproj", str(projector)])
    assert (out / "mmproj-model.gguf").read_bytes() == projector.read_bytes()
    for name in "README.md", "params.yaml", "report.html":
        assert (
            "float.gguf" in (text := (out / name).read_text()) and str(tmp_path.parent) not in text
        )
    capsys.readouterr()
    main(["eval", str(folder), str(out), f"-S{settings[0]}", "--json"])
    measured = read_json(out / "metrics.json")["perplexity"]["kl"]
    assert json.loads(capsys.readouterr().out)[0]["kl"] == pytest.approx(measured, 1e-3)
