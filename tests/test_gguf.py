"""GGUF files, read by the gguf package and run by the real llama.cpp."""

import json
import re
import shutil
import subprocess

import gguf
import numpy as np
import pytest
import torch
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer, GemmaTokenizer, LlamaTokenizer

from bitfold.core.solve import round_table
from bitfold.errors import BitfoldError
from bitfold.export.gguf.from_table import from_table
from bitfold.export.gguf.read import GgufFile, decode
from bitfold.export.gguf.tokenizer import SPLITTERS
from bitfold.export.gguf.write import Encoder
from bitfold.export.sources import Sources
from bitfold.formats.grid import quantize
from bitfold.formats.scheme import TYPES, Scheme, Search
from bitfold.formats.uniform import Uniform
from bitfold.formats.weight import QuantizedWeight
from bitfold.models.experts import split_experts
from bitfold.models.load import load_folder
from tests.tiny import CHAT_TEMPLATE, corpus, make_model, make_tokenizer, save_model

needs_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-perplexity"), reason="llama.cpp is not on the PATH"
)
BOTH = {"export.formats": ["gguf", "dense"]}
CONTEXT = 64


def llama(program, *arguments):
    done = subprocess.run(
        [program, *map(str, arguments)], capture_output=True, stdin=subprocess.DEVNULL, timeout=120
    )
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace")


def logged(ending, *command, streams=slice(2)):
    """On a busy machine llama.cpp can exit before its logging thread has written `ending`."""
    for _ in range(30):
        if re.search(ending, said := "".join(llama(*command)[streams])):
            return said
    raise AssertionError(f"no {ending} in: {said[-2000:]}")


def completion(file, prompt, tokens):
    greedy = "-m", file, "-p", prompt, "-n", tokens, "--temp", 0, "-no-cnv", "-t", 1
    return logged(r"\n\n\Z", "llama-completion", *greedy, streams=slice(1))


@pytest.mark.parametrize(
    ("scheme", "scale", "kind"),
    [
        *(
            (Scheme(bits, 32), -0.0123, kind)
            for bits, kind in [(2, "Q4_0"), (4, "Q4_0"), (5, "Q5_0"), (6, "Q8_0"), (8, "Q8_0")]
        ),
        (Scheme(4, "tensor"), 0.0123, "Q4_0"),
        (Scheme(1.58, None), 0.0123, "TQ1_0"),
        (Scheme(1.58, 64), 0.0123, "Q4_0"),
        (Scheme(1, 128, midrise=True), 0.0123, "Q1_0"),
        (Scheme(1, 64, midrise=True), 0.0123, "Q4_0"),
        (Scheme(4, 32, midrise=True), 0.0123, "Q5_0"),
        (Scheme(4, 32, symmetric=False), 0.0123, "Q5_0"),
        (Scheme(7, None, symmetric=False), 0.0123, "Q8_0"),
    ],
    ids=str,
)
def test_each_grid_gets_the_smallest_exact_type(scheme, scale, kind):
    torch.manual_seed(0)
    shape = scheme.scale_shape(6, 512)
    zero = None if scheme.symmetric else torch.randint(scheme.lo, scheme.hi + 1, shape).float()
    grid = Uniform(scheme, (scale * 2.0 ** torch.randint(3, shape)).half().float(), zero)
    weight = QuantizedWeight.from_positions(
        torch.randint(scheme.lo, scheme.hi + 1, (6, 512)).float(), grid
    )
    data = grid.ggml(weight.codes())
    assert scheme.ggml_type(512) == kind
    assert torch.tensor(decode(data.numpy(), gguf.GGMLQuantizationType[kind])).equal(
        weight.dequantize()
    )


def test_the_file_says_what_widening_cost_and_carries_the_chat_template(project, capsys):
    project.run({"export.formats": ["dense", "gguf"], "quant.bits": 3}, "export")
    metrics = project.metrics("export")["gguf"]
    weights = 2 * (2 * 64 * 64 + 2 * 32 * 64 + 3 * 128 * 64)
    assert (metrics["widening_bytes"], metrics["max_weight_error"]) == (weights // 8, 0)
    assert "3 bits as Q4_0" in capsys.readouterr().err
    reader = gguf.GGUFReader(project.artifact("export/gguf/model.gguf"))
    assert reader.fields["tokenizer.chat_template"].contents() == CHAT_TEMPLATE
    assert "output.weight" not in [tensor.name for tensor in reader.tensors]


@pytest.mark.parametrize("quant", [{"bits": 3}, {"bits": 2}, {"bits": 1.58}, {"target_bits": 3.5}])
def test_fewer_bits_that_give_no_smaller_file_are_refused(project, quant):
    with pytest.raises(BitfoldError, match="types that fit these rows are IQ4_NL, Q4_0, Q4_1"):
        project.run(BOTH | {"quant": quant}, "resolve")


def test_the_refusal_names_narrow_types_where_the_rows_take_them(project, tmp_path):
    folder = save_model(tmp_path / "model", hidden_size=256, intermediate_size=256)
    with pytest.raises(BitfoldError, match="these rows are IQ3_XXS, IQ3_S, Q3_K"):
        project.run(BOTH | {"model.name": str(folder), "quant.bits": 3}, "resolve")


def test_a_wrong_byte_fails_the_export(project, monkeypatch):
    def flipped(self, name, kind, encode=Encoder.encode):
        data = encode(self, name, kind)
        data[-1] ^= name == "blk.1.attn_k.weight"
        return data

    monkeypatch.setattr(Encoder, "encode", flipped)
    with pytest.raises(BitfoldError, match=r"other weights in blk\.1\.attn_k"):
        project.run(BOTH | {"train.method": "none"}, "export")


def test_a_float_file_of_ours_gives_the_tensors_of_the_table(project, tmp_path):
    floats = {"train.method": "none", "quant.bits": 16, "export.formats": ["gguf"]}
    file = project.run(floats, "export").artifact("export/gguf/model.gguf")
    given = {"export.gguf_from": str(shutil.copy(file, tmp_path / "float.gguf"))}
    solved = floats | {"quant.bits": 4, "ptq.method": "guided"}
    by_table = project.run(solved, "export").metrics("export")["gguf"]["bytes"], data_of(file)
    assert by_table == (
        project.run(solved | given, "export").metrics("export")["gguf"]["bytes"],
        data_of(file),
    )


def data_of(file):
    return {tensor.name: tensor.data.tobytes() for tensor in gguf.GGUFReader(file).tensors}


def test_draft_experts_may_be_stored_fused_or_one_by_one():
    model, mlp = split_experts(make_model("qwen3_5_moe")), "mtp.layers.0.mlp.experts"
    both, down = torch.randn(4, 64, 64), torch.randn(4, 64, 32)
    each = {"gate": both[:, :32], "up": both[:, 32:], "down": down}
    for carried in (
        {f"{mlp}.gate_up_proj": both, f"{mlp}.down_proj": down},
        {f"{mlp}.{e}.{kind}_proj.weight": each[kind][e] for kind in each for e in (2, 0, 3, 1)},
    ):
        sources = Sources(model, carried)
        tensors = from_table(sources).tensors
        for kind, expected in each.items():
            tensor = tensors[f"blk.2.ffn_{kind}_exps.weight"]
            assert torch.cat(list(tensor.values(sources))).view(tensor.shape).equal(expected)


@pytest.mark.parametrize(
    "scheme",
    [*map(Scheme.named, TYPES), Scheme(3, 32, False), Scheme(1.58), Scheme(4, "tensor")],
    ids=lambda scheme: scheme.label,
)
def test_some_rows_of_a_weight_are_those_of_the_whole(scheme):
    matrix = torch.randn(7, 512, generator=torch.Generator().manual_seed(0))
    grid, positions = quantize(matrix, scheme, Search())
    weight, rows = QuantizedWeight.from_positions(positions, grid), torch.tensor([5, 0, 5, 3])
    assert weight.take(rows).dequantize().equal(weight.dequantize()[rows])


def test_a_table_that_is_rounded_in_parts_is_the_table_rounded_whole(monkeypatch):
    monkeypatch.setattr("bitfold.core.solve.TABLE_PART", 1)
    torch.manual_seed(0)
    table = torch.nn.Embedding(90, 256).requires_grad_(False)
    for scheme in Scheme.named("Q4_K"), Scheme(3, 64, False), Scheme(1.58):
        grid, positions = quantize(table.weight, scheme, Search())
        whole = QuantizedWeight.from_positions(positions, grid)
        assert round_table(table, scheme, Search()).dequantize().equal(whole.dequantize())


def test_rows_that_32_does_not_divide_stay_in_float(project, tmp_path, capsys):
    folder = save_model(tmp_path / "model", intermediate_size=80)
    project.run({"model.name": str(folder), "export.formats": ["gguf"]}, "export")
    assert (
        GgufFile(project.artifact("export/gguf/model.gguf")).kind("blk.0.ffn_down.weight") == "BF16"
    )
    assert "rows of model.layers.*.mlp.down_proj, so these stay" in capsys.readouterr().err


def test_a_granite_without_rotary_attention_is_refused(project, tmp_path):
    folder = save_model(tmp_path / "model", "granitemoehybrid", position_embedding_type="nope")
    with pytest.raises(BitfoldError, match="only with rotary attention"):
        project.run(BOTH | {"model.name": str(folder)}, "resolve")


def sentencepiece_tokenizer():
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(
        [" ".join(text.split()) for text in corpus()],
        trainers.BpeTrainer(vocab_size=250, show_progress=False),
    )
    learned = json.loads(learner.to_str())["model"]
    tokens = [
        "<unk>",
        "<s>",
        "</s>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *learned["vocab"],
    ]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return LlamaTokenizer(
        vocabulary, [tuple(pair) for pair in learned["merges"]], add_bos_token=True
    )


LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "config", "quant"),
    [
        (
            "llama",
            {"rope_parameters": LLAMA3_ROPE},
            {"layers": [{"match": "embeddings", "bits": 8}]},
        ),
        (
            "mistral",
            {"sliding_window": 256, "vocab_size": 512, "eos_token_id": 2},
            {"symmetric": False},
        ),
        ("qwen2", {}, {"bits": 8}),
        ("llama", {}, {"type": "IQ4_NL", "layers": [{"match": "embeddings"}]}),
        ("granite", {}, {"type": "Q8_0", "layers": [{"match": "up_proj", "type": "MXFP4"}]}),
        ("granitemoehybrid", {}, {"max_mb": 0.1}),
    ],
    ids=["llama", "mistral", "qwen2", "IQ4_NL", "granite", "granite 4"],
)
def test_llama_cpp_tokenizes_generates_and_scores_as_transformers_does(
    project, tmp_path, family, config, quant
):
    own = sentencepiece_tokenizer() if family == "mistral" else None
    folder = save_model(tmp_path / "model", family, own, initializer_range=0.2, **config)
    project.run(BOTH | {"model.name": str(folder), "quant": quant}, "export")
    file, dense = project.artifact("export/gguf/model.gguf"), project.artifact("export/dense")
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(dense),
        AutoTokenizer.from_pretrained(dense),
    )
    text = "Größe 12345, it's  here\n\n" + "\n".join(corpus()[:3]).strip()
    (tmp_path / "text").write_text(text)
    common = ["-m", file, "--no-escape"]

    ids = tokenizer(text)["input_ids"]
    assert json.loads(llama("llama-tokenize", *common, "-f", tmp_path / "text", "--ids")[0]) == ids

    # llama-perplexity scores the second half of each window, and starts each with any BOS.
    windows = torch.tensor(ids[: len(ids) // CONTEXT * CONTEXT]).view(-1, CONTEXT)
    if own:
        windows[:, 0] = tokenizer.bos_token_id
    logits = model(windows).logits.detach()[:, CONTEXT // 2 : -1]
    ours = cross_entropy(logits.transpose(1, 2), windows[:, CONTEXT // 2 + 1 :]).exp()
    scoring = "llama-perplexity", *common, "-f", tmp_path / "text", "-c", CONTEXT, "-t", 1
    whole = logged("Final estimate", *scoring)
    theirs = float(re.search(r"Final estimate: PPL = ([\d.]+)", whole)[1])
    assert theirs == pytest.approx(float(ours), rel=0.01)

    prompt = tokenizer("The value of", return_tensors="pt")
    expected = tokenizer.decode(
        model.generate(**prompt, max_new_tokens=1, do_sample=False)[0], skip_special_tokens=True
    )
    assert completion(file, "The value of", 1).strip() == expected.strip()


def llama_log_probabilities(file, text):
    """Of the second half of two windows, from the file that llama-perplexity keeps for KL."""
    kept = text.with_suffix(".logits")
    options = "-c", CONTEXT, "--chunks", 2, "-t", 1, "--kl-divergence-base", kept
    options += "-ctk", "f32", "-ctv", "f32", "-fa", "off"
    llama("llama-perplexity", "-m", file, "--no-escape", "-f", text, *options)
    header = np.fromfile(kept, np.int32, 3 + 2 * CONTEXT, offset=len("_logits_"))
    vocabulary = header[1]
    row = np.dtype([("step", "f4"), ("least", "f4"), ("steps", "u2", vocabulary + vocabulary % 2)])
    rows = np.fromfile(kept, row, offset=len("_logits_") + header.nbytes)
    found = rows["least"][:, None] + rows["step"][:, None] * rows["steps"][:, :vocabulary]
    return torch.tensor(header[3:]).view(2, -1).long(), torch.tensor(found)


YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32}
LONG = {"rope_type": "longrope", "partial_rotary_factor": 0.75}
LONG |= {"short_factor": [1, 1.2, 1.4, 1.6, 1.8, 2], "long_factor": [1, 2, 3, 5, 8, 13]}
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e3},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
ARCHITECTURE_CASES = {
    "gemma3 with another period": (
        "gemma3_text",
        {"layer_types": ["sliding_attention", "full_attention"] * 3},
    ),
    "gemma3 with scaled rope": (
        "gemma3_text",
        {"rope_parameters": GEMMA_ROPE, "final_logit_softcapping": 5.0},
    ),
    "qwen3 with yarn": ("qwen3", {"rope_parameters": YARN}),
    "llama with yarn": ("llama", {"rope_parameters": YARN}),
    "qwen2 with linear rope": (
        "qwen2",
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0}},
    ),
    "phi3 past its first context": (
        "phi3",
        {"rope_parameters": LONG, "original_max_position_embeddings": 32},
    ),
    "phi3 within it": ("phi3", {"rope_parameters": LONG, "original_max_position_embeddings": 256}),
}


@needs_llama_cpp
@pytest.mark.parametrize(("family", "config"), ARCHITECTURE_CASES.values(), ids=ARCHITECTURE_CASES)
def test_each_architecture_has_transformers_tokens_and_logits(project, tmp_path, family, config):
    folder, text = save_model(tmp_path / "model", family, **config), tmp_path / "text"
    text.write_text(corpus()[0])
    changes = {"model.name": str(folder), "quant.type": "Q8_0", "train.method": "none"}
    project.run(BOTH | changes | {"ptq.method": "rtn"}, "export")
    file, wide = project.artifact("export/gguf/model.gguf"), tmp_path / "f32.gguf"
    # Beside quantized weights, llama.cpp rounds the activations too.
    llama("llama-quantize", "--allow-requantize", file, wide, "F32", 1)
    windows, theirs = llama_log_probabilities(wide, text)
    assert (
        windows.flatten().tolist()
        == AutoTokenizer.from_pretrained(folder)(corpus()[0])["input_ids"][: 2 * CONTEXT]
    )
    logits = load_folder(project.artifact("export/dense"), False)(windows).logits
    ours = logits[:, CONTEXT // 2 : -1].log_softmax(-1).flatten(0, 1)
    assert (ours - theirs).abs().amax(1).quantile(0.9) < 0.01
    assert (ours - llama_log_probabilities(file, text)[1]).abs().median() < 0.05


@pytest.mark.parametrize(
    ("family", "config", "message"),
    [
        ("qwen3_moe", {"norm_topk_prob": False}, "normalize the chosen"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "experts in every block"),
        ("gemma3_text", {"query_pre_attn_scalar": 64}, "query_pre_attn_scalar"),
        (
            "gemma3_text",
            {"layer_types": ["sliding_attention"] + ["full_attention"] * 5},
            "even intervals",
        ),
        ("deepseek_v3", {"rope_interleave": False}, "neighbouring rows"),
        ("gpt_oss", {"swiglu_limit": 5.0}, "swiglu_limit"),
        ("lfm2", {"conv_bias": True}, "no biases"),
        ("gemma4_text", {"num_kv_shared_layers": 1}, "keys and values of other blocks"),
        ("qwen3", {"rope_parameters": YARN | {"beta_fast": 8.0}}, "YaRN's beta_fast"),
        ("qwen3", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "type dynamic"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(
    project, tmp_path, family, config, message
):
    folder = save_model(tmp_path / "model", family, **config)
    with pytest.raises(
        BitfoldError, match=f"{message}.*this run: compressed-tensors, dense, (mlx, )?bitfold"
    ):
        project.run(BOTH | {"model.name": str(folder)}, "resolve")


@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "splitter"),
    [("gemma3_text", None), ("gemma4_text", None)]
    + [("phi3", name) for name in ("gpt-4o", "qwen35", "deepseek-v3")],
)
def test_other_families_tokenizers_split_alike_in_llama_cpp(project, tmp_path, family, splitter):
    if splitter:
        own = make_tokenizer()
        patterns = next(key for key, name in SPLITTERS.items() if name == splitter)
        steps = (
            *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns),
            pre_tokenizers.ByteLevel(False, use_regex=False),
        )
        own.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(list(steps))
    else:
        learned = json.loads(sentencepiece_tokenizer().backend_tokenizer.to_str())["model"]
        own = GemmaTokenizer(
            learned["vocab"], list(map(tuple, learned["merges"])), bos_token="<s>", eos_token="</s>"
        )
    sizes = {"vocab_size": 544} | ({"vocab_size_per_layer_input": 544} if "4" in family else {})
    folder = save_model(tmp_path / "model", family, own, **sizes)
    changes = {"model.name": str(folder), "train.method": "none", "ptq.method": "rtn"}
    file = project.run(BOTH | changes, "export").artifact("export/gguf/model.gguf")
    text = "Größe 12345, it's  here, camelCase a/b\n\n" + corpus()[0].strip()
    found = llama("llama-tokenize", "-m", file, "--no-escape", "-p", text, "--ids")[0]
    start = [own.bos_token_id] if family == "gemma4_text" else []
    assert json.loads(found) == start + AutoTokenizer.from_pretrained(folder)(text)["input_ids"]


@needs_llama_cpp
@pytest.mark.parametrize(("bits", "kind"), [(1, "Q1_0"), (1.58, "TQ1_0")])
def test_llama_cpp_unpacks_the_rarer_types_to_our_values(project, tmp_path, bits, kind):
    folder = save_model(
        tmp_path / "model", hidden_size=256, intermediate_size=256, num_hidden_layers=1
    )
    changes = {
        "model.name": str(folder),
        "train.method": "none",
        "quant": {"bits": bits, "group_size": None},
    }
    file = project.run(BOTH | changes, "export").artifact("export/gguf/model.gguf")
    llama("llama-quantize", "--allow-requantize", file, tmp_path / "f32.gguf", "F32", 1)
    packed, unpacked = (
        next(t for t in gguf.GGUFReader(path).tensors if t.name == "blk.0.ffn_up.weight")
        for path in (file, tmp_path / "f32.gguf")
    )
    model = AutoModelForCausalLM.from_pretrained(project.artifact("export/dense"))
    assert packed.tensor_type.name == kind
    assert torch.tensor(unpacked.data).equal(model.model.layers[0].mlp.up_proj.weight)
