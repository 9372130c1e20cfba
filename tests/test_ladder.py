"""Several sizes in one folder, presets, `--fit`, and `bitfold plan`."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st

import bitfold
from benchmarks.random_models import layout_of
from bitfold.commands.main import main
from bitfold.config.params import ModelParams, QuantParams
from bitfold.config.reading import nested, parse_params, read_yaml
from bitfold.export.gguf.presets import preset_types
from bitfold.files import hash_file, read_json, visible_files
from bitfold.formats.scheme import PRESET_BITS, Scheme
from bitfold.plan.budget import with_size
from bitfold.run.resolve.probe import model_outline
from bitfold.run.resolve.sources import resolve_model
from bitfold.run.sizes import file_stem, labels
from bitfold.run.workspace import Workspace
from tests import tiny
from tests.running import Killed
from tests.test_gguf import logged, needs_llama_cpp
from tests.test_quantize import here  # noqa: F401
from tests.tiny import save_model

pytestmark = pytest.mark.usefixtures("here")
WIDE = {"hidden_size": 256, "intermediate_size": 256}
PLAINLY = "--recipe", "small", "-Strain.method=none"


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return str(save_model(tmp_path_factory.mktemp("wide") / "Tiny-Chat", **WIDE))


@pytest.fixture
def make(model):
    def run(*options, output="out"):
        main(["quantize", model, "-o", output, *PLAINLY, *options])
        return Path(output)

    return run


def planned(capsys, model, *options):
    capsys.readouterr()
    main(["plan", str(model), *options, "--json"])
    return json.loads(capsys.readouterr().out)


def files(folder, pattern="*.gguf"):
    return {file.name: hash_file(file) for file in sorted(folder.glob(pattern))}


def test_sizes_share_their_work_and_each_is_the_file_that_it_is_alone(make, model, capsys):
    sizes = "--max-mb", "0.4", "--max-gb", "0.0006", "--type", "Q4_K_M"
    expected = planned(capsys, model, *PLAINLY, *sizes)["bytes"]
    out, said = make(*sizes), capsys.readouterr()
    stages = re.findall(r"\] (\w+):", said.err)
    assert [stages.count(name) for name in ("baseline", "calibrate", "ptq")] == [1, 1, 3]
    assert said.err.count("The whole run takes") == 1

    made = {file.stat().st_size: file for file in out.glob("*.gguf")}
    assert [file.name for _, file in sorted(made.items())] == [
        f"Tiny-Chat-{label}.gguf" for label in ("Q3_K_S", "Q4_K_M", "Q5_K_S")
    ]
    assert sorted(made) == pytest.approx(sorted(expected), rel=0.01)
    assert all(size <= most for size, most in zip(sorted(made), sorted(expected), strict=True))
    alone = make("--format", "gguf", "--max-mb", "0.6", output="alone") / "model.gguf"
    assert hash_file(alone) == hash_file(made[max(made)])

    card = ModelCard.load(out / "README.md")
    assert card.data.library_name == "gguf" and (out / "sizes.png").stat().st_size
    for label, figures in read_json(out / "metrics.json")["sizes"].items():
        metrics = read_json(out / "details" / label / "metrics.json")
        assert figures["kl"] == metrics["perplexity"]["kl"]
        assert re.search(rf"\| {label} \|.* {figures['kl']:.3f} \|", card.text)
        (source,) = re.findall("^FROM (.*)", (out / f"details/{label}/Modelfile").read_text())
        assert (out / "details" / label / source).stat().st_size == figures["bytes"]
    private = str(Path(model).parent).encode(), str(Path.cwd()).encode()
    everything = (*visible_files(out), out / ".bitfold.json")
    assert not [file for file in everything if any(p in file.read_bytes() for p in private)]

    main(["verify", "out"])
    assert "the model that was measured" in capsys.readouterr().out
    made[min(made)].write_bytes(b"other")
    with pytest.raises(SystemExit, match="has changed"):
        main(["verify", "out"])


def test_a_size_is_added_and_none_is_lost_or_made_again(make, capsys):
    gguf_of = ["--format", "gguf", "--max-mb"]
    first = hash_file(make(*gguf_of, "0.6") / "model.gguf")
    with pytest.raises(SystemExit, match="To add a size to it, give both"):
        make(*gguf_of, "0.5")
    capsys.readouterr()
    out = make(*gguf_of, "0.6", "--max-mb", "0.5")
    two = files(out)
    assert first in two.values() and capsys.readouterr().err.count("] ptq") == 1

    three = files(make(*gguf_of, "0.45"))
    assert two.items() < three.items() and len(read_json(out / "metrics.json")["sizes"]) == 3
    capsys.readouterr()
    assert files(make(*gguf_of, "0.5", "--max-mb", "0.6")) == three
    assert "already holds" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="another run"):
        make(*gguf_of, "0.4", "-Sseed=1")
    assert files(out) == three

    assert files(make(*gguf_of, "0.5", "--max-mb", "0.6", "--overwrite")) == two
    assert "] ptq" not in capsys.readouterr().err
    main(["verify", "out"])
    (typed,) = re.findall(
        r"```sh\n(bitfold quantize.*?)\n```", (out / "README.md").read_text(), re.S
    )
    assert re.findall(r"--max-mb (\S+)", typed) == ["0.5", "0.6"]


def test_a_run_that_is_killed_keeps_the_sizes_that_it_made(make, monkeypatch, capsys):
    sizes = "--format", "gguf", "--max-mb", "0.6", "--max-mb", "0.5"

    def rename(path, target, original=Path.rename):
        if path.name == "draft" and path.with_name("previous").exists():
            raise Killed  # with the folder moved aside
        return original(path, target)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Path, "rename", rename)
        make(*sizes)
    capsys.readouterr()
    assert len(files(make(*sizes))) == 2
    assert "] ptq" not in capsys.readouterr().err


def test_other_formats_get_a_folder_for_each_size(model):
    params = read_yaml(Path("recipes/small.yaml")) | {"train": {"method": "none"}}
    metrics = bitfold.quantize(model, "out", params, sizes=[{"max_mb": 0.7}, {"type": "FP8"}])
    assert set(metrics) == {"0.7MB", "FP8"}
    for label, figures in metrics.items():
        size = Path("out", label, "model.safetensors").stat().st_size
        assert size == figures["export"]["compressed_tensors"]["bytes"]
    main(["verify", "out"])
    with pytest.raises(bitfold.BitfoldError, match=r"quant\.act_bits"):
        bitfold.quantize(model, "out", params, sizes=[{"act_bits": 8}])


@pytest.mark.parametrize(
    "sizes",
    [[{"bits": 3}, {"max_mb": 0.7}], [{"max_mb": 0.7, "group_size": 64}, {"max_mb": 0.65}]],
)
def test_the_cards_commands_make_sizes_that_no_option_lists(model, sizes):
    params = read_yaml(Path("recipes/small.yaml")) | {"train": {"method": "none"}}
    made = bitfold.quantize(model, "out", params, sizes=sizes)
    typed = re.findall(r"^bitfold (?:.*\\\n)*.*", Path("out/README.md").read_text(), re.M)
    shutil.copy(params["data"]["train"], ".")  # The card has only the last part of a path.
    for command in typed:
        main(["quantize", model, *shlex.split(command.replace("\\\n", ""))[3:]])
    for label in made:
        assert files(Path(label), "*.safetensors") == files(Path("out", label), "*.safetensors")


@pytest.mark.parametrize(("size", "drifts"), [("0.3", True), ("0.6", False)])
def test_a_plan_says_whether_a_size_corrects_drift(make, model, capsys, size, drifts):
    options = "--format", "gguf", "--max-mb", size, "-Sptq.method=guided"
    main(["plan", model, *PLAINLY, *options])
    assert ("with drift" in capsys.readouterr().out) == drifts
    metrics = read_json(make(*options) / "metrics.json")
    assert bool(metrics["ptq"]["drift_corrected_layers"]) == drifts


@needs_llama_cpp
def test_llama_cpp_finds_each_size_by_its_label_and_the_cards_command_runs(make, tmp_path):
    out = make("--type", "Q4_K_M", "--type", "Q8_0", "--max-mb", "0.45")
    assert {t.tensor_type.name for t in gguf.GGUFReader(out / "Tiny-Chat-Q8_0.gguf").tensors} == {
        *("Q8_0", "F32")
    }
    repository, commit = tmp_path / "hub/models--me--tiny", "a" * 40
    shutil.copytree(out, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    briefly = ["--offline", "-p", "Hello", "-n", "2", "--single-turn", "-t", "1", "-v"]
    # A random model's bytes may not be UTF-8, on which llama-cli aborts.
    briefly += ["--temp", "0", "--grammar", "root ::= [a-z]+"]

    def loaded(*command):
        done = subprocess.run(
            [*command, *briefly],
            cwd=out,
            env=os.environ | {"LLAMA_CACHE": str(tmp_path / "hub")},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=60,
            check=True,
        )
        return set(re.findall(rb"Tiny-Chat-(\w+)\.gguf \(version", done.stderr))

    for label in read_json(out / "metrics.json")["sizes"]:
        assert loaded("llama-cli", "-hf", f"me/tiny:{label}") == {label.encode()}
    (typed,) = re.findall(r"llama-\w+ -m .*", (out / "README.md").read_text())
    assert len(loaded(*shlex.split(typed))) == 1


@given(
    st.lists(st.floats(1, 17), min_size=1, max_size=12),
    st.sets(st.sampled_from([*PRESET_BITS]), max_size=8),
)
def test_labels_differ_and_rise_with_the_size(bits, taken):
    given = labels([(None, value) for value in bits], taken)
    assert len({*given} - taken) == len(bits)
    ranks = [
        list(PRESET_BITS).index(label)
        for _, label in sorted(zip(bits, given, strict=True), key=lambda p: p[0])
    ]
    assert ranks == sorted(ranks)


def test_a_models_name_holds_no_label():
    assert file_stem("google/gemma-3-4b-it-qat-q4_0-unquantized") == "gemma-3-4b-it-qat-unquantized"
    assert file_stem("my $(model) é") == "my-model"


@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"num_key_value_heads": 1, "tie_word_embeddings": False}),
        ("llama", {"hidden_size": 96}),
        ("phi3", {}),
    ],
    ids=["shared keys", "narrow", "fused"],
)
def test_a_preset_has_the_size_of_llama_quantizes(project, tmp_path, family, changes):
    model = save_model(tmp_path / "model", family, **WIDE | {"num_hidden_layers": 16} | changes)
    settings = {"model.name": str(model), "export.formats": ["gguf"], "train.method": "none"}
    floats = project.run(settings | {"quant.bits": 16}, "export").artifact("export/gguf/model.gguf")
    header = floats.stat().st_size - sum(t.n_bytes for t in gguf.GGUFReader(floats).tensors)
    writer = gguf.GGUFWriter(imatrix := tmp_path / "imatrix.gguf", "imatrix")
    writer.add_array("imatrix.datasets", ["none"])
    for key in "chunk_count", "chunk_size":
        writer.add_uint32(f"imatrix.{key}", 1)
    writer.add_tensor("blk.0.attn_output.weight.in_sum2", np.ones((1, 256), np.float32))
    writer.add_tensor("blk.0.attn_output.weight.counts", np.ones((1, 1), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    params, (ref, layout) = (
        parse_params(nested(settings)),
        resolve_model(ModelParams(name=str(model)), project.workspace),
    )
    outline, gaps = model_outline(ref, params.export, project.workspace), {}
    for preset in PRESET_BITS:
        command = ["llama-quantize", "--dry-run", "--imatrix", imatrix, floats, preset]
        said = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        theirs = float(re.search(r"quant size *= *([\d.]+) MiB", said)[1]) * 2**20 + header
        asked = params.model_copy(update={"quant": QuantParams(preset=preset)})
        gaps[preset] = with_size(asked, layout, outline, layout.tied).quant.max_bytes - theirs
    assert not {preset: gap for preset, gap in gaps.items() if abs(gap) > 0.006 * 2**20}


def test_a_presets_bits_are_those_of_its_types_in_llama_3_8b():
    layout = layout_of("8B")
    for preset, bits in PRESET_BITS.items():
        types = preset_types(preset, layout, False, {})
        total = sum(
            Scheme.named(types[name]).nbytes(t.rows, t.columns)
            for name, t in layout.targets.items()
        )
        assert 8 * total / layout.weights == pytest.approx(bits, abs=0.015), preset


def allocated_by_llama_cpp(file, context):
    """Return the bytes of the cache and states, and of the buffers."""
    options = "-m", file, "-c", context, "-p", "a", "-n", 1, "-v", "-no-cnv", "--no-warmup", "-t", 1
    said = logged("compute buffer size is", "llama-completion", *options, "-fit", "off")
    sizes = dict.fromkeys(("KV", "RS", "compute"), 0.0)
    for kind, size in re.findall(r"CPU +(KV|RS|compute) buffer size = *([\d.]+) MiB", said):
        sizes[kind] += float(size) * 2**20
    return sizes


@needs_llama_cpp
@pytest.mark.parametrize(
    "family", ["llama", "gemma3_text", "gemma4_text", "qwen3_5", "lfm2", "deepseek_v3", "gpt_oss"]
)
def test_fit_counts_what_llama_cpp_allocates(tmp_path, family, capsys):
    kind, settings = deepcopy((tiny.FAMILIES | tiny.MORE_FAMILIES)[family])
    text = settings.get("text_config", settings)
    text |= {"max_position_embeddings": 8192, "vocab_size": 32768}
    text |= {"vocab_size_per_layer_input": 32768} if family == "gemma4_text" else {}
    tiny.random_model(kind, settings).bfloat16().save_pretrained(model := tmp_path / "model")
    tiny.make_tokenizer().save_pretrained(model)
    options = [*PLAINLY, "-Sptq.method=rtn", "--fit", "0.2", "--context", "6000"]
    (ours,) = planned(capsys, model, *options)["running_bytes"]
    main(["quantize", str(model), "-o", "out", *PLAINLY, "--bits", "16", "--format", "gguf"])
    theirs = allocated_by_llama_cpp("out/model.gguf", 6000)
    assert ours["KV cache"] == pytest.approx(theirs["KV"], abs=2e4)
    assert ours["recurrent states"] == pytest.approx(theirs["RS"], abs=1e4)
    assert ours["buffers"] == pytest.approx(theirs["compute"], rel=0.05)


def test_fit_gives_the_largest_file_that_leaves_that_room(make, model, capsys):
    (besides,) = planned(capsys, model, *PLAINLY, "--fit", "1", "--context", "256")["running_bytes"]
    gb = (sum(besides.values()) + 450_000) / 1e9
    size = (make("--fit", str(gb), "--context", "256") / "model.gguf").stat().st_size
    assert 445_000 < size <= 450_000


@pytest.mark.parametrize(
    "family", ["llama", "gpt2", "t5", "qwen3_moe", "gemma4", "qwen3_5", "llama4_text"]
)
def test_a_config_alone_gives_the_layout_of_the_whole_model(
    model_folder, tmp_path, family, project
):
    bare = shutil.copytree(
        model_folder(family), tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors")
    )
    _, whole = resolve_model(ModelParams(name=str(model_folder(family))), project.workspace)
    _, found = resolve_model(
        ModelParams(name=str(bare)), Workspace(tmp_path, tmp_path / "state", weightless=True)
    )
    apart = {"storage"}  # which has the same tensors in another order
    assert found.model_dump(exclude=apart) == whole.model_dump(exclude=apart)


@pytest.mark.parametrize("options", ["", "--format gguf", "--format mlx", "--type FP8", "--bits 3"])
def test_plan_downloads_no_weights_and_knows_the_files_size(
    make, model, options, capsys, monkeypatch, tmp_path
):
    snapshot, fetched = tmp_path / ("c" * 40), []
    snapshot.mkdir()

    def download(name, file, revision):
        fetched.append(file)
        return shutil.copy(Path(model, file), snapshot)

    listing = [SimpleNamespace(rfilename=file.name) for file in Path(model).iterdir()]
    with monkeypatch.context() as patch:
        patch.setattr("huggingface_hub.hf_hub_download", download)
        patch.setattr(
            "huggingface_hub.HfApi.model_info", lambda *_, **__: SimpleNamespace(siblings=listing)
        )
        record = planned(capsys, "me/Tiny-Chat", *PLAINLY, *options.split())
        main(["plan", "me/Tiny-Chat", *PLAINLY, *options.split()])
    assert "config.json" in fetched and "model.safetensors" not in fetched
    assert re.search(r"8 rows of .*\bTime .*\bDisk ", capsys.readouterr().out, re.S)
    assert record.keys() > {"memory_bytes", "gpu_bytes", "disk_bytes", "seconds"}
    assert not list(Path().glob(".*"))
    (export,) = read_json(make(*options.split()) / "metrics.json")["export"].values()
    assert record["bytes"] == [pytest.approx(export["bytes"], rel=0.01)]


def test_the_commands_set_the_process_up_before_torch_is_imported():
    program = "import sys, bitfold.commands.plan; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
