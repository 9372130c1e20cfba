"""What a run does with no settings: its text, its method, its size, and its verdict on chatting."""

import subprocess
from contextlib import nullcontext

import gguf
import pytest
import torch
from torch.nn.functional import kl_div

import bitfold
from benchmarks.random_models import layout_of
from bitfold.commands.main import main
from bitfold.config.reading import nested, overlay, parse_params
from bitfold.data.store import IGNORED, TokenRows
from bitfold.devices import Hardware
from bitfold.errors import BitfoldError
from bitfold.files import read_json, write_json_lines
from bitfold.models.load import load_folder
from bitfold.plan.defaults import with_method
from bitfold.plan.fit import FEWEST_TOKENS, Room, with_fitting_tokens
from bitfold.plan.schemes import choose_schemes
from bitfold.plan.text import wanted_tokens
from bitfold.report.summary import SUMMARIZED, summary
from bitfold.report.verdict import check_endings
from tests.solving import plan_of
from tests.test_gguf import needs_llama_cpp
from tests.tiny import make_tokenizer, save_model

AUTO = {
    "data": {"train": "builtin:mix", "seq_len": 96},
    "calibrate": {"samples": "auto", "tokens": 1536},
    "train.method": "none",
}
CHAT = {"perplexity.chat": {"answers": 4, "max_new_tokens": 12, "long_len": 64}}


def calibration_text(project, changes=None):
    project.run(merged(changes or {}), "tokenize")
    rows = TokenRows(project.artifact("tokenize/calibration.arrow")).first(None)
    return [make_tokenizer().decode(ids) for ids, _ in rows]


def merged(changes):
    return overlay(nested(AUTO), nested(changes))


@pytest.fixture
def users_file(tmp_path):
    write_json_lines(tmp_path / "mine.jsonl", [{"text": "Quokka number one. " * 9}] * 60)
    return str(tmp_path / "mine.jsonl")


def test_a_chat_model_is_calibrated_on_its_own_chats_and_on_plain_text(project):
    rows = calibration_text(project)
    assert (len(rows), sum(row.startswith("<|start|>") for row in rows)) == (16, 8)
    counts = {"rows": 16, "tokens": 1536, "tokens_from_train": 0, "tokens_of_chats": 768}
    assert project.metrics("tokenize")["calibration"] == counts
    assert project.run(AUTO, "calibrate").metrics("calibrate")["samples"] == 16


def test_a_base_model_writes_what_the_mix_lacks(project, tmp_path, monkeypatch):
    monkeypatch.setattr("bitfold.data.own_text.mixed_documents", lambda kind: [f"{kind}. " * 12])
    base = save_model(tmp_path / "base", tokenizer=make_tokenizer(None))
    rows = calibration_text(project, {"model.name": str(base)} | CHAT)
    assert len(set(rows)) == 16 and not any("<|start|>user" in row for row in rows)
    assert not project.artifact("tokenize/test/chat.json").exists()


@pytest.mark.parametrize("family", ["t5", "gpt2", "mixtral", "gemma3", "gemma4_text", "qwen3_5"])
def test_other_families_calibrate_and_distil_on_that_text(new_project, family):
    changes = {"calibrate": {"init": "guided", "tokens": 384}, "quant.bits": 3}
    changes |= {"train": {"method": "scales", "steps": 1}, "export.formats": ["bitfold"]}
    project = new_project(family).run(merged(changes), "ptq")
    counts = project.metrics("tokenize")["calibration"]
    assert (counts["tokens"], counts["tokens_of_chats"]) == (384, 0 if family == "t5" else 192)
    assert project.metrics("calibrate")["samples"] == 4
    rows = len(TokenRows(project.artifact("tokenize/train.arrow")))
    assert rows == project.metrics("tokenize")["train"]["rows"] + counts["tokens_of_chats"] // 96


def test_some_windows_are_long_and_end_in_an_answer_about_their_text(project, monkeypatch):
    for name, length in (("LONG_WINDOW", 256), ("WINDOW", 64), ("CHAT_WINDOW", 64)):
        monkeypatch.setattr(f"bitfold.plan.text.{name}", length)
    rows = calibration_text(project, {"data.seq_len": None, "calibrate.tokens": 2048})
    lengths = TokenRows(project.artifact("tokenize/calibration.arrow")).lengths().tolist()
    assert lengths == [64] * 28 + [256]
    assert "Summarize the text above.<|end|>\n<|start|>assistant\n" in rows[-1]


@pytest.mark.parametrize(
    ("changes", "mine", "others"),
    [({}, 8, 8), ({"calibrate.own_text": False}, 16, 0), ({"train.method": "lora"}, 8, 8)],
    ids=["adds", "only", "tuning"],
)
def test_the_users_data_adds_to_the_rest_unless_they_say_otherwise(
    project, users_file, changes, mine, others
):
    rows = calibration_text(project, {"data.train": users_file} | changes)
    count = sum("Quokka" in row for row in rows)
    assert (count, len(rows) - count) == (mine, others)


def test_only_data_is_an_option_of_the_command(model_folder, users_file, tmp_path):
    settings = ["calibrate.tokens=512", "perplexity.chat.answers=0", "perplexity.max_windows=1"]
    options = [f"-S{setting}" for setting in (*settings, "lm_eval.tasks=[]")]
    command = ["quantize", str(model_folder("llama")), "-o", str(tmp_path / "out"), *options]
    main([*command, "--data", users_file, "--only-data"])
    counts = read_json(tmp_path / "out/metrics.json")["tokenize"]["calibration"]
    assert counts["tokens"] == counts["tokens_from_train"] == 512


def test_sampled_text_is_kept_for_other_runs_and_none_is_written_for_plain_rounding(
    new_project, monkeypatch
):
    first = calibration_text(new_project(name="a"), CHAT)
    monkeypatch.setattr("bitfold.data.sampler.sample", lambda *_: pytest.fail("sampled again"))
    assert calibration_text(new_project(name="b"), CHAT) == first
    plain = new_project(name="c").run(merged({"ptq.method": "rtn", "seed": 1}), "ptq")
    assert plain.metrics("ptq")["layers"] == 14


def test_the_amount_follows_the_width_and_on_a_cpu_the_cost():
    def per_column(size, depth, on_gpu):
        layout = layout_of(size, depth)
        widest = max(target.columns for target in layout.layers.values())
        return wanted_tokens(parse_params({}), layout, on_gpu) / widest

    assert per_column("1.1B", 22, True) == per_column("7B", 32, True) == 32
    assert 4 <= per_column("7B", 32, False) < 5 < per_column("1.1B", 22, False) < 32


def test_the_amount_shrinks_to_what_the_machine_has_room_for():
    params, layout = with_method(parse_params({})), layout_of("7B", 32)
    schemes = choose_schemes(params, layout, False)

    def tokens(disk):
        room = Room(1e12, Hardware("cuda", 1e12, True), disk, one_process=True)
        return with_fitting_tokens(params, layout, schemes, room).calibrate.tokens

    assert wanted_tokens(params, layout, True) == tokens(1e12) > tokens(3.2e10) > tokens(1)
    assert tokens(1) == FEWEST_TOKENS


def test_a_gpu_that_cannot_hold_the_model_gets_less_text_to_write():
    params, layout = with_method(parse_params({})), layout_of("8B")
    schemes = choose_schemes(params, layout, False)

    def tokens(gpu_gb):
        room = Room(1e12, Hardware("cuda", gpu_gb * 1e9, True), 1e12, one_process=True)
        return with_fitting_tokens(params, layout, schemes, room).calibrate.tokens

    assert wanted_tokens(params, layout, True) == tokens(25.3) > 4 * tokens(16)
    assert tokens(16) >= wanted_tokens(params, layout, False)


def test_machines_with_and_without_a_gpu_share_their_results(project, monkeypatch):
    changes = merged({"calibrate.tokens": None, "resources.device": "cpu"})
    monkeypatch.setattr("bitfold.plan.text.WEIGHTS_TIMES_TOKENS_ON_CPU", 1)
    project.run(changes, "calibrate")
    on_cpu = project.workspace.read_limits().calibration_tokens
    monkeypatch.setattr(
        "bitfold.run.stages.resolve.hardware", lambda *_: Hardware("cuda", 1e11, True)
    )
    assert project.run(changes, "calibrate").ran == ["resolve"]
    assert project.workspace.read_limits().calibration_tokens > on_cpu


@pytest.mark.parametrize(
    ("changes", "method"),
    [
        ({}, "none"),
        ({"quant.target_bits": 4}, "none"),
        ({"quant.bits": 3}, "scales"),
        ({"quant.target_bits": 3}, "scales"),
        ({"quant.act_bits": 8}, "scales"),
        ({"train.steps": 5}, "lr_qat"),
        ({"calibrate.init": "rtn"}, "lr_qat"),
    ],
    ids=str,
)
def test_the_default_method_trains_only_where_that_pays(changes, method):
    assert plan_of({"train.method": "auto"} | changes).train.train.method == method


@needs_llama_cpp
@pytest.mark.parametrize(("family", "hidden"), [("llama", 256), ("mistral", 256), ("llama", 96)])
def test_a_gguf_with_no_size_is_as_large_as_q4_k_m_and_has_named_types(
    project, tmp_path, family, hidden
):
    wide = {"hidden_size": hidden, "intermediate_size": 256, "num_hidden_layers": 8}
    model = save_model(tmp_path / "model", family, sliding_window=None, **wide)
    settings = {"model.name": str(model), "export.formats": ["gguf"], "quant.group_size": 64}
    settings |= {"train.method": "none", "ptq.method": "rtn"}
    floats = project.run(settings | {"quant.bits": 16}, "export").artifact("export/gguf/model.gguf")
    theirs = tmp_path / "theirs.gguf"
    subprocess.run(["llama-quantize", floats, theirs, "Q4_K_M"], check=True, capture_output=True)
    size = read_json(project.run(settings, "resolve").artifact("resolve/export.json"))["most_bytes"]
    assert size == pytest.approx(theirs.stat().st_size, abs=500)
    if hidden == 96:
        ours = project.run(settings, "export").artifact("export/gguf/model.gguf")
        assert 0.99 * size < ours.stat().st_size <= size
        types = {t.tensor_type.name for t in gguf.GGUFReader(ours).tensors if len(t.shape) > 1}
        assert len(types) > 1 and not types & {"F32", "F16", "BF16"}


def test_the_verdict_on_chatting_is_that_of_stock_models_and_comes_first(project, model_folder):
    project.run(CHAT | {"train.method": "none"})
    folder, chat = (
        project.artifact("export/compressed-tensors"),
        project.metrics("perplexity")["chat"],
    )
    models = load_folder(model_folder("llama"), False), load_folder(folder, False)
    for name, figures in {
        "answers": chat,
        **{n: chat[n] for n in ("code", "languages", "long")},
    }.items():
        divergences, agreements = [], []
        for ids, labels in TokenRows(project.artifact(f"tokenize/test/chat-{name}.arrow")).first(
            None
        ):
            scored = torch.tensor(labels[1:]) != IGNORED
            before, after = (
                m(torch.tensor([ids])).logits[0, :-1][scored].log_softmax(-1) for m in models
            )
            divergences.append(kl_div(after, before, log_target=True, reduction="none").sum(-1))
            agreements.append(before.argmax(-1) == after.argmax(-1))
        assert figures["kl"] == pytest.approx(float(torch.cat(divergences).mean()), rel=1e-3), name
        assert figures["top1_agreement"] == pytest.approx(
            float(torch.cat(agreements).float().mean()), abs=2e-3
        )
    assert chat["tokens"] <= 4 * 12 and chat["long"]["tokens"] == 16

    labels = [figure.label for figure in summary(project.workspace.read_metrics(*SUMMARIZED))]
    assert labels[2:5] == ["KL on chat answers", "Top-1 agreement on them", "Answers that end"]
    card = (folder / "README.md").read_text()
    assert card.index("held-out answers") < card.index("its perplexity")
    small = nested(
        {"data.test": project.settings["data"]["test"], "perplexity.max_windows": 1} | CHAT
    )
    assert bitfold.evaluate(model_folder("llama"), folder, small)["chat"]["kl"] == pytest.approx(
        chat["kl"], rel=1e-3
    )


def test_a_file_whose_answers_stop_ending_is_not_exported(project, tmp_path, monkeypatch):
    """A model is taught to answer Yes, and a fault in the solver then makes it ramble."""
    questions = [
        "Why?",
        "What is the capital of Peru?",
        "Write a poem.",
        "Hello there, how are you?",
    ]
    chats = (
        [{"role": "user", "content": q * n}, {"role": "assistant", "content": "Yes"}]
        for q in questions
        for n in (1, 2, 3)
    )
    write_json_lines(tmp_path / "chats.jsonl", ({"messages": chat} for chat in chats))
    taught = {"data": {"train": str(tmp_path / "chats.jsonl"), "seq_len": 96}, "quant.bits": 16}
    taught |= {"train": {"method": "full", "lr": 0.01, "steps": 40, "validate_every": 40}}
    model = project.run(taught | {"export.formats": ["dense"]}, "export").artifact("export/dense")
    changes = {"model.name": str(model.rename(tmp_path / "taught")), "train.method": "none"}
    changes |= {"perplexity.chat": {"answers": 16, "max_new_tokens": 8, "long_len": None}}

    project.run(changes | {"quant.bits": 8}, "export")
    assert (
        project.metrics("perplexity")["chat"]["ended"]
        > 0.8
        < project.metrics("baseline")["chat"]["ended"]
    )
    broken = changes | {"quant": {"bits": 1, "group_size": "tensor"}, "ptq.method": "rtn"}
    broken |= {"quant.layers": [{"match": "embeddings", "bits": 1}], "export.formats": ["bitfold"]}
    monkeypatch.setattr(
        "bitfold.core.problem.stored_matrix_of", lambda layer: torch.randn_like(layer.weight)
    )
    with pytest.raises(BitfoldError, match=r"only \d+% of the final model's answers end"):
        project.run(broken, "export")
    assert project.run(broken | {"perplexity.chat.must_end": False}, "export").ran == [
        "resolve",
        "export",
    ]


@pytest.mark.parametrize(
    ("before", "after", "fails"), [(28, 23, False), (28, 14, True), (3, 0, False), (0, 0, False)]
)
def test_fewer_endings_fail_a_run_only_far_outside_the_noise(before, after, fails):
    final = {"ended": after / 32, "protocol": {"windows": 32}}
    metrics = {"baseline": {"chat": {"ended": before / 32}}, "perplexity": {"chat": final}}
    with pytest.raises(BitfoldError) if fails else nullcontext():
        check_endings(metrics)
