"""Each family's matrices, with their roles and the inputs that they share."""

from collections import Counter

import pytest

from bitfold.config.layout import input_groups
from bitfold.models.describe import describe
from bitfold.models.experts import split_experts
from tests.tiny import FAMILIES, make_model, make_tokenizer

SPLIT = [["query", "key", "value"], ["output"], ["gate", "up"], ["down"]]
FUSED = [["qkv"], ["output"], ["up"], ["down"]]
GROUPS = dict.fromkeys(FAMILIES, SPLIT) | dict.fromkeys(("gpt2", "gpt_neox", "bloom"), FUSED)
GROUPS["granitemoehybrid"] = [*SPLIT[:2], ["gate_up"], ["down"]]
GROUPS |= {
    "mixtral": SPLIT[:2] + SPLIT[2:] * 4,
    "t5": [*SPLIT[:2], ["query"], ["key", "value"], *FUSED[1:]],
}


def layout_of(family):
    return describe(split_experts(make_model(family)), make_tokenizer())


@pytest.mark.parametrize("family", FAMILIES)
def test_the_last_blocks_roles_by_shared_input(family):
    layers = layout_of(family).layers
    last = list(layers.values())[-1].block
    groups = input_groups({name: t for name, t in layers.items() if t.block == last})
    assert sorted(sorted(layers[n].role for n in group) for group in groups) == sorted(
        map(sorted, GROUPS[family])
    )


def test_fused_experts_are_a_target_each():
    layout = layout_of("mixtral")
    assert [(t.role, t.rows, t.columns) for t in layout.uncovered] == [("router", 4, 64)] * 2
    assert Counter((t.role, t.expert, t.rows, t.columns) for t in layout.experts.values()) == {
        (role, expert, *shape): 2
        for role, shape in (("gate", (128, 64)), ("up", (128, 64)), ("down", (64, 128)))
        for expert in range(4)
    }


def test_layers_that_a_server_fuses_get_a_note_if_their_schemes_differ(project, capsys):
    project.run({"quant.layers": [{"match": "down_proj", "bits": 8}]}, "resolve")
    assert "different schemes" not in capsys.readouterr().err
    project.run({"quant.layers": [{"match": "up_proj", "bits": 8}]}, "resolve")
    assert "up_proj and 2 more: it fuses these layers" in capsys.readouterr().err
