"""Two real processes on gloo, over loopback."""

import signal
import socket

import pytest
import torch
from safetensors.torch import load_file

from bitfold.errors import BitfoldError
from bitfold.files import hash_file, write_json
from tests.running import COIN, NO_STEP, at_step, curve, finish, start_train, trained

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs no GPU, or two"),
]
FILE = "train/tensors.safetensors"
# Rows of unequal length, and a last batch of one row, which leaves a process without any.
UNEVEN = COIN | {
    "data.rows": list(range(7)),
    "data.validation": "builtin:coin-flip",
    "train": {"batch_size": 3, "grad_accum": 2, "steps": 4, "validation_rows": 7},
}


@pytest.fixture(autouse=True)
def _loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def two(folder, kind, **more):
    if kind == "ddp" and not more:
        return {"train.processes": 2}
    path = folder / "accelerate.yaml"
    write_json(path, {"distributed_type": {"ddp": "MULTI_CPU", "fsdp": "FSDP"}[kind], **more})
    return {"train.processes": 2, "train.accelerate_config": str(path)}


@pytest.mark.parametrize(
    ("kind", "train"),
    [
        ("ddp", {"method": "lr_qat", "loss": "distill"}),
        ("ddp", {"method": "qat", "rule": "nso", "nso": {"sigma": 1e-4}}),
        ("ddp", {"method": "lora", "rule": "sam"}),
        ("ddp", {"method": "sparse"}),
        ("fsdp", {"method": "lr_qat", "loss": "distill", "gradient_checkpointing": True}),
        ("fsdp", {"method": "qat"}),
        ("fsdp", {"method": "full"}),
        ("fsdp", {"method": "lora", "rule": "nso", "select_by": "accuracy", "hessian_draws": 1}),
        ("fsdp", {"method": "sparse", "rule": "sam"}),
    ],
    ids=str,
)
def test_two_processes_give_the_result_of_one(new_project, kind, train):
    changes = UNEVEN | {f"train.{key}": value for key, value in train.items()}
    one, both = new_project(name="one"), new_project(name="two")
    start = trained(one, changes | NO_STEP | {"train.select_by": "loss"})
    expected = trained(one, changes)
    found = trained(both, changes | two(both.folder, kind))

    for name in ("train", "validation"):
        assert curve(both, name) == pytest.approx(curve(one, name), rel=2e-4)
    for key, value in one.metrics("train").items():
        wanted = pytest.approx(value, rel=2e-3) if isinstance(value, float) else value
        assert both.metrics("train")[key] == wanted, key
    assert one.metrics("train")["best_step"] == 4

    def distance(first, second):
        keys = [key for key in first if "::" not in key]
        return torch.cat([(first[key] - second[key]).flatten() for key in keys]).norm()

    assert distance(found, expected) < 0.01 * distance(expected, start)
    share = both.timing("train")["model_bytes"] / one.timing("train")["model_bytes"]
    assert share == pytest.approx(0.5 if kind == "fsdp" else 1, abs=0.01)
    both.run(changes | two(both.folder, kind), "fuse")
    assert both.metrics("fuse")["max_logit_error"] < 2e-5


def test_sharded_experts_train_although_a_process_sends_some_no_token(new_project):
    changes = UNEVEN | {
        "train.method": "scales",
        "data.seq_len": 2,
        "data.train": "builtin:python-docs",
    }
    changes |= {"data.validation": None, "data.rows": None, "data.max_tokens": 400}
    one, both = new_project("mixtral", "one"), new_project("mixtral", "two")
    trained(one, changes), trained(both, changes | two(both.folder, "fsdp"))
    assert curve(both, "train") == pytest.approx(curve(one, "train"), rel=1e-3)


def test_a_dead_rank_fails_the_stage_and_a_sharded_run_resumes_to_the_same_bytes(new_project):
    undisturbed, killed = new_project(name="a"), new_project(name="b")
    settings = {"steps": 6, "checkpoint_every": 2, "rule": "nso", "keep_epochs": True}
    changes = UNEVEN | {f"train.{k}": v for k, v in settings.items()} | two(killed.folder, "fsdp")
    killed.run(changes, "calibrate")

    kill_rank = "os.environ['RANK'] == '1' and os.kill(os.getpid(), signal.SIGKILL)"
    status, said = finish(start_train(killed, at_step(4, kill_rank)))
    assert status == 1
    assert "training process 1 ended with SIGKILL" in said

    # The workers would sleep past the test's patience, if they outlived their stage.
    kill_stage = "os.environ['RANK'] == '0' and os.kill(stage(), 9); time.sleep(600)"
    status, said = finish(start_train(killed, at_step(6, kill_stage)))
    assert (status, "resuming after step 2" in said) == (-signal.SIGKILL, True)

    # As if the second process had died before it saved.
    (newest,) = killed.workspace.state.glob("resume/*/process-1/state.zip")
    newest.unlink()
    for project in (killed, undisturbed):
        project.run(changes, "train")
    assert killed.metrics("train")["best_step"] > 4
    for file in (FILE, "train/epoch-1/tensors.safetensors"):
        assert hash_file(killed.artifact(file)) == hash_file(undisturbed.artifact(file))


def test_two_machines_each_end_with_the_result(new_project):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = {"main_process_ip": "127.0.0.1", "main_process_port": probe.getsockname()[1]}
    machines = [new_project(name=f"machine {rank}") for rank in range(2)]
    for rank, machine in enumerate(machines):
        two(machine.folder, "ddp", num_machines=2, machine_rank=rank, **address)
        shared = {"train": {"processes": 2, "accelerate_config": "accelerate.yaml"}}
        machine.run(shared, "calibrate")
    for status, said in map(finish, [start_train(machine) for machine in machines]):
        assert status == 0, said
    first, second = (load_file(machine.artifact(FILE)) for machine in machines)
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    alone = new_project(name="alone").run(until="train")
    assert curve(machines[1], "train") == pytest.approx(curve(alone, "train"), rel=1e-3)


@pytest.mark.parametrize(
    ("config", "train", "message"),
    [
        ({"distributed_type": "DEEPSPEED"}, {}, "distributed_type is 'DEEPSPEED'"),
        ({"fsdp_config": {"fsdp_version": 1}}, {}, "fsdp_version is 1"),
        ({"num_processes": 4}, {"processes": 2}, "num_processes is 4, but"),
        ({"num_processes": 2, "num_machines": 2}, {}, "give main_process_ip"),
        ({"num_processes": 8}, {}, "batch_size is shared by 8"),
        ({"distributed_type": "FSDP"}, {"processes": 2, "method": "qlora"}, "not work under FSDP"),
    ],
)
def test_a_config_that_cannot_work_is_refused(project, config, train, message):
    write_json(project.folder / "accelerate.yaml", config)
    with pytest.raises(BitfoldError, match=message):
        project.run({"train": train | {"accelerate_config": "accelerate.yaml"}}, "resolve")


def test_a_config_that_accelerate_wrote_is_read_and_its_unused_keys_are_named(project, capsys):
    from accelerate.utils import write_basic_config

    path = write_basic_config("bf16", project.folder / "accelerate.yaml")
    project.run({"train.accelerate_config": str(path)}, "resolve")
    assert "no use is made of mixed_precision" in capsys.readouterr().err
