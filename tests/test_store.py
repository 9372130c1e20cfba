"""The store, and the resuming that the solvers get from it."""

import random
import shutil
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import torch

from bitfold.core import allocate, solve
from bitfold.core.backward import BackwardPass
from bitfold.files import atomic_file
from bitfold.formats.scheme import Scheme
from bitfold.store import JsonStore, SeriesStore, Store
from tests.running import Killed, flip
from tests.solving import quantized


@dataclass
class Foreign:
    value: int


def never():
    pytest.fail("it was computed again")


def test_a_value_is_computed_once_for_its_inputs(tmp_path):
    value = {Scheme(3, 32): [torch.arange(4), None, 1.5]}
    Store(tmp_path).within("costs", 1, "a").get("key", lambda: value)
    ((scheme, (tensor, *rest)),) = Store(tmp_path).within("costs", 1, "a").get("key", never).items()
    assert (scheme, tensor.tolist(), rest) == (Scheme(3, 32), [0, 1, 2, 3], [None, 1.5])
    assert Store(tmp_path).within("costs", 2, "a").get("key", lambda: "other") == "other"


def test_an_entry_with_a_foreign_class_is_not_opened(tmp_path):
    Store(tmp_path).put("key", Foreign(1))
    assert not Store(tmp_path).has("key")


@pytest.mark.parametrize("kind", [Store, JsonStore, SeriesStore])
def test_no_flipped_bit_or_cut_changes_what_is_returned(tmp_path, kind):
    def compute():
        return [list(range(50))] * 2 if kind is JsonStore else [torch.arange(50.0)] * 2

    kind(tmp_path).get("key", compute)
    path, rng = kind(tmp_path).path("key"), random.Random(0)
    whole = path.read_bytes()
    for place in range(0, len(whole), {JsonStore: 1, Store: 3, SeriesStore: 7}[kind]):
        flipped = whole[:place] + bytes([whole[place] ^ 1 << rng.randrange(8)]) + whole[place + 1 :]
        path.write_bytes(flipped if place % 10 else whole[:place])
        values = kind(tmp_path).get("key", compute)
        assert [list(map(int, value)) for value in values] == [list(range(50))] * 2, place


def test_a_scan_goes_on_from_its_state_and_repairs_a_lost_result(tmp_path):
    def scan(dies_at=None):
        steps = []

        def step(block, totals, add):
            if block == dies_at:
                raise Killed
            steps.append(block)
            add(totals[0] + block)
            return totals[0] + block

        read = Store(tmp_path).scan("Sums", [4, 3, 2, 1], step, [10])
        assert [read(block) for block in (4, 3, 2, 1)] == [14, 17, 19, 20]
        return steps

    with pytest.raises(Killed):
        scan(dies_at=2)
    assert (scan(), scan()) == ([2, 1], [])
    Store(tmp_path).discard(3)
    assert scan() == [4, 3, 2, 1]


def test_states_in_memory_write_no_file_and_outlast_a_change_in_place(tmp_path):
    def step(block, states, add):
        (state,) = states
        add(state.add_(block))
        assert block == 4 or states[0] + block == state  # The first is not from the store.
        assert not list(tmp_path.glob("states/*"))
        total = int(state)
        state.zero_()
        return total

    read = Store(tmp_path).scan("Sums", [4, 3, 2, 1], step, [torch.tensor(10)], in_memory=True)
    assert [read(block) for block in (4, 3, 2, 1)] == [14, 17, 19, 20]


@pytest.mark.parametrize("run", ["guided", "drift", "gptq"])
def test_a_device_that_holds_the_states_ends_with_the_same_bytes(monkeypatch, run):
    expected = result(RUNS[run], None)
    monkeypatch.setattr("bitfold.models.stream.BlockStream.can_hold", lambda *_: True)
    monkeypatch.setattr("bitfold.store.SeriesStore.writing", None)
    assert result(RUNS[run], None) == expected


RUNS = {
    "guided": {"quant.layers": [{"match": "head", "bits": 8}]},
    "budget": {"quant.target_bits": 4.5},
    "drift": {"quant.bits": 2},
    "gptq": {"ptq.method": "gptq"},
}


def result(changes, folder, family="llama"):
    _, made, metrics = quantized(changes, family, 4, folder)
    return {name: weight.digest() for name, weight in made.layers.items()}, made.costs, metrics


@pytest.mark.parametrize(
    ("family", "changes"),
    [*(("llama", changes) for changes in RUNS.values()), ("t5", {})],
    ids=[*RUNS, "t5"],
)
def test_killed_before_every_write_a_run_still_ends_with_the_same_bytes(
    tmp_path, monkeypatch, family, changes
):
    expected, seen = result(changes, None, family), set()

    @contextmanager
    def dying(path):
        with atomic_file(path) as draft:
            yield draft
            # Each entry fails the first time, but for the signals that a block makes for itself.
            if path not in seen and path.parent.name != "signals":
                seen.add(path)
                raise Killed

    monkeypatch.setattr("bitfold.store.atomic_file", dying)
    for kills in range(99):
        try:
            assert result(changes, tmp_path, family) == expected
            break
        except Killed:
            assert len(seen) == kills + 1
    assert 8 < kills < 98


@pytest.mark.parametrize(
    ("run", "owner", "step", "dies_at", "again"),
    [
        ("guided", BackwardPass, "step", 3, 1),
        ("guided", solve, "guided", 6, 4 + 1),
        ("budget", allocate, "sample_costs", 9, 7),
        ("drift", solve, "guided", 7, 4),
        ("gptq", solve, "gptq", 6, 4),
    ],
)
def test_a_kill_loses_only_the_block_in_hand(
    tmp_path, monkeypatch, run, owner, step, dies_at, again
):
    calls, original = [], getattr(owner, step)

    def dying(*arguments):
        calls.append(None)
        if len(calls) == dies_at:
            raise Killed
        return original(*arguments)

    monkeypatch.setattr(owner, step, dying)
    with pytest.raises(Killed):
        result(RUNS[run], tmp_path)
    monkeypatch.setattr(BackwardPass, "_predictions", None)
    result(RUNS[run], tmp_path)
    assert len(calls) == dies_at + again


@pytest.mark.parametrize("dies_at", [3, 12], ids=["while measuring", "while rounding"])
def test_whichever_entry_is_damaged_is_done_again(tmp_path, monkeypatch, capsys, dies_at):
    changes, put, writes = RUNS["budget"], Store.put, []
    expected = result(changes, None)

    def dying(*arguments):
        writes.append(None)
        if len(writes) == dies_at:
            raise Killed
        put(*arguments)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Store, "put", dying)
        result(changes, tmp_path / "killed")
    entries = sorted((tmp_path / "killed").rglob("*.zip"))
    assert len(entries) >= 2
    for index, entry in enumerate(entries):
        copy = shutil.copytree(tmp_path / "killed", tmp_path / str(index))
        flip(copy / entry.relative_to(tmp_path / "killed"))
        assert result(changes, copy) == expected
    assert "is damaged" in capsys.readouterr().err
