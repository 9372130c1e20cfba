"""bitfold quantize, as a command and as a function."""

import signal
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest
import transformers
from filelock import FileLock

import bitfold
from bitfold.checkpoint.manifest import read_manifest
from bitfold.commands.main import main
from bitfold.commands.project import find_recipe
from bitfold.config.reading import nested, overlay, read_params, read_yaml
from bitfold.files import hash_file, read_json, write_json
from bitfold.report.public import public_metrics
from bitfold.run import quantize as module
from tests.running import at_step, finish, planted
from tests.tiny import make_model

EXTRAS = {"metrics.json", "params.yaml", "report.html", "README.md", ".bitfold.json", "SHA256SUMS"}


@pytest.fixture
def here(tmp_path, small):
    """An empty folder, but for a recipe that makes a run short."""
    settings = nested(small())
    del settings["model"]
    write_json(tmp_path / "here/recipes/small.yaml", settings)
    with chdir(tmp_path / "here"):
        yield tmp_path / "here"


@pytest.fixture
def arguments(model_folder):
    return ["quantize", str(model_folder("llama")), "-o", "out", "--recipe", "small"]


def names(folder):
    return {path.name for path in folder.iterdir()}


def test_the_folder_is_the_export_and_equals_the_pipelines(
    here, arguments, project, capsys, monkeypatch
):
    expected, loads = project.run(), []
    load = transformers.LlamaForCausalLM.from_pretrained
    monkeypatch.setattr(
        transformers.LlamaForCausalLM,
        "from_pretrained",
        lambda source, **k: loads.append(source) or load(source, **k),
    )
    capsys.readouterr()
    main(arguments)

    export, out, said = (
        expected.artifact("export/compressed-tensors"),
        here / "out",
        capsys.readouterr(),
    )
    assert (names(here), names(out)) == ({"recipes", "out"}, names(export) | EXTRAS)
    assert hash_file(out / "model.safetensors") == hash_file(export / "model.safetensors")
    stages = [path.stem for path in expected.folder.glob("metrics/*.json")]
    ref = read_manifest(expected.artifact("ptq")).model
    metrics = {stage: expected.metrics(stage) for stage in stages}
    assert read_json(out / "metrics.json") == public_metrics(metrics, ref)
    params = read_params(out / "params.yaml")
    assert (params.model.name, params.data.train) == (Path(ref.name).name, "text.jsonl")
    assert params.train == read_params(expected.folder / "params.yaml").train
    assert len(loads) == 2  # the source, and the export to check it
    assert "left" in said.err
    assert said.out.endswith("Model:  out\nReport: out/report.html\n")
    assert f"{expected.metrics('perplexity')['perplexity']:.2f} ±" in said.out


def test_options_go_over_recipes_and_further_formats_go_inside(here, arguments, small):
    text = small()["data"]["train"]
    more = ["--recipe", "gguf", "--type", "iq4_nl", "--format", "gguf", "--format", "dense"]
    more += ["--data", text, "--data", "builtin:python-docs", "-S", "train.lr=2e-5"]
    main([*arguments, *more, "-S", "+quant.layers=[{match:mlp,bits:8}]"])
    assert names(here / "out") == EXTRAS | {"model.gguf", "Modelfile", "dense"}
    params = read_params(here / "out/params.yaml")
    assert (params.quant.type, params.train.lr, params.train.steps) == ("IQ4_NL", 2e-5, 4)
    assert params.data.train == ["text.jsonl", "builtin:python-docs"]
    assert [(rule.match, rule.model_fields_set) for rule in params.quant.layers] == [
        ("mlp", {"match", "bits"})
    ]
    assert read_json(here / "out/metrics.json")["ptq"]["layers_by_bits"] == {"4": 8, "8": 6}


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--bits", "9"], r"quant\.bits is 9, but"),
        (["--type", "IQ4_NL", "--format", "compressed-tensors"], "no type IQ4_NL. .*: dense, gguf"),
        (["--type", "Q4_KM"], "Did you mean Q4_K_M"),
        (["--type", "Q4_K_M", "--format", "dense"], "gguf must be the first"),
        (["-S", "quant.type=Q4_K_M"], r"set quant\.preset"),
        (["--bits", "4", "--max-mb", "1"], "--bits cannot go with"),
        (["--context", "64"], "that --fit leaves room for"),
        (["--fit", "0.001"], "and llama.cpp . MB more for 512 tokens"),
        (["--fit", "1", "--context", "1024"], "has 512 positions"),
        (["--max-mb", "1", "--max-mb", "0.001"], "takes at least"),
        (["--format", "ggfu"], "Did you mean gguf"),
        (["--format", "onnx"], r"export\.formats\.0 is 'onnx'"),
        (["--recipe", "bset"], "Did you mean best"),
        (["--data", "nowhere/"], "nowhere/ is not a file"),
        (["-S", "quant.group_size=48"], "Sizes that fit"),
        (["-S", "resources.memory_gb=0.1"], "No setting makes this model fit"),
        (["-S", "train.step=4"], r"Did you mean train\.steps"),
        (["-S", "train.steps"], "write key=value"),
        (["-S", "train.steps=4,8"], "give one value"),
        (["-S", "data.test=größe.txt"], "in quotes"),
        (["--bits", "3", "-S", "quant.bits=2"], "but the command also gives 3"),
        (["-S", "model.name=other"], "but the command also gives"),
        (["-S", "export.formats=[]"], "no model to write"),
        (["-S", "train.keep_epochs=true"], "needs a project"),
        (["-o", "."], "holds the current folder"),
        (["-o", "recipes"], "did not write it"),
        (["-o", "recipes/small.yaml"], "is a file"),
        (["-o", "recipes/small.yaml/out"], "cannot write beside"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_a_mistake_is_explained_before_any_work_and_leaves_nothing(
    here, arguments, more, message, capsys
):
    with pytest.raises(SystemExit, match=message):
        main([*(own for own in arguments if more[0] != "-o" or own not in ("-o", "out")), *more])
    assert "tokenize" not in capsys.readouterr().err
    assert [path.name for path in here.rglob("*")] == ["recipes", "small.yaml"]


def test_its_own_folder_is_replaced_unless_someone_added_to_it(here, arguments, capsys):
    main([*arguments, "--format", "dense"])
    capsys.readouterr()
    main([*arguments, "--format", "dense"])
    assert "already holds this very run" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="holds the source model"):
        main(["quantize", "out", "-o", "out"])
    main([*arguments, "--format", "gguf", "--overwrite"])
    assert names(here / "out") == EXTRAS | {"model.gguf", "Modelfile"}
    for name in ("README.md", ".notes"):
        (here / "out" / name).write_text("mine")
        with pytest.raises(SystemExit, match=f"added or changed since bitfold wrote it: {name}"):
            main([*arguments, "--overwrite"])
        assert (here / "out" / name).read_text() == "mine"
        (here / "out" / name).unlink()


def test_a_folder_that_fills_during_the_run_is_kept_and_so_is_the_work(
    here, arguments, monkeypatch, capsys
):
    def run_stage(name, workspace, original=module.run_stage):
        original(name, workspace)
        if name == "report":
            write_json(here / "out/mine.json", 1)

    monkeypatch.setattr(module, "run_stage", run_stage)
    with pytest.raises(SystemExit, match="did not write it"):
        main(arguments)
    (here / "out/mine.json").unlink()
    capsys.readouterr()
    main(arguments)
    assert "] train" not in capsys.readouterr().err
    assert "model.safetensors" in names(here / "out")


@pytest.mark.slow
def test_killed_and_run_again_it_goes_on_to_the_same_bytes(
    here, arguments, capsys, monkeypatch, tmp_path
):
    arguments += ["-S", "train.checkpoint_every=1"]
    with monkeypatch.context() as patch:
        for key, value in planted(
            tmp_path, at_step(3, "os.kill(os.getpid(), signal.SIGKILL)")
        ).items():
            patch.setenv(key, value)
        command = [sys.executable, "-m", "bitfold.commands", *arguments]
        assert finish(subprocess.Popen(command, stderr=subprocess.PIPE))[0] == -signal.SIGKILL
    assert not (here / "out").exists()

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="same command again"):
        patch.setattr(module.Output, "publish", lambda *_: signal.raise_signal(signal.SIGINT))
        main(arguments)
    said = capsys.readouterr().err
    assert ("resuming after step 2" in said, "] calibrate" in said) == (True, False)
    assert not (here / "out").exists()

    main(arguments)
    assert "] train" not in capsys.readouterr().err
    main(["undisturbed" if own == "out" else own for own in arguments])
    assert read_json(here / "out/.bitfold.json") == read_json(here / "undisturbed/.bitfold.json")


def test_two_runs_cannot_write_one_folder(here, arguments):
    module._work_folder(here / "out")
    with FileLock(here / ".out.bitfold/lock"), pytest.raises(SystemExit, match="another process"):
        main(arguments)


def test_the_function_returns_the_metrics_and_leaves_the_callers_state(here, model_folder):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    params = overlay(read_yaml(find_recipe("small")), {"train": {"precision": "bfloat16"}})
    metrics = bitfold.quantize(model_folder("llama"), here / "a b/ü", params)
    assert metrics == read_json(here / "a b/ü/metrics.json")
    assert (metrics["train"]["steps"], accelerator.mixed_precision) == (4, "no")
    with pytest.raises(bitfold.BitfoldError, match=r"see bitfold\.prepare"):
        bitfold.quantize(make_model(), "out")
