"""data.train: self."""

import pytest
import torch

from bitfold.data import builtin
from bitfold.data.builtin import MIX_KINDS, mixed_documents
from bitfold.data.sampling import openings, sample
from bitfold.errors import BitfoldError
from bitfold.models.head import draw_tokens
from tests.tiny import VOCABULARY, make_model, make_tokenizer

SELF = {"data": {"train": "self", "self_tokens": 640}}


def test_tokens_are_drawn_in_proportion():
    probabilities = torch.tensor([0.0, 0.5, 0.0, 0.125, 0.375, 0.0])
    drawn = draw_tokens(probabilities.expand(64, -1), torch.arange(64) / 64)
    assert (drawn.bincount(minlength=6) / 64).equal(probabilities)


@pytest.mark.parametrize("family", ["mistral", "gpt2"])
def test_each_sample_follows_the_stock_model_without_a_cache(family):
    model, draws = make_model(family), torch.rand(3, 20, generator=torch.Generator().manual_seed(0))
    prompts = torch.tensor([[0, 5, 6], [0, 7, 8], [0, 9, 9]])
    rows = sample(model, prompts, draws, VOCABULARY)
    assert rows[:, :2].equal(prompts[:, 1:])
    tokens = rows[:, 2:]
    probabilities = model(torch.nn.functional.pad(rows, (1, -1))).logits[:, 2:].softmax(-1)
    upper = probabilities.cumsum(-1).gather(2, tokens[..., None])[..., 0]
    lower = upper - probabilities.gather(2, tokens[..., None])[..., 0]
    assert ((lower - 1e-5 <= draws) & (draws <= upper + 1e-5)).all()


def test_samples_open_as_every_kind_of_text():
    tokenizer = make_tokenizer()
    texts = tokenizer.batch_decode(openings(tokenizer, 8, 6))
    assert len(set(texts)) == 8
    for kind in MIX_KINDS:
        assert any(mixed_documents(kind)[0].startswith(text) for text in texts), kind


def test_a_run_needs_no_training_data_and_follows_the_seed(new_project):
    def rows(name, seed):
        project = new_project(name=name).run(SELF | {"seed": seed}, "tokenize")
        return project.artifact("tokenize/train.arrow").read_bytes()

    assert rows("a", 0) == rows("b", 0) != rows("b", 1)
    project = new_project(name="a").run(SELF, "train")
    assert project.metrics("train")["objective"] == "distill"
    assert project.metrics("tokenize")["train"]["tokens"] >= 576


def test_another_mix_samples_again(project, monkeypatch):
    assert "tokenize" in project.run(SELF, "tokenize").ran
    assert "tokenize" not in project.run(SELF, "tokenize").ran
    monkeypatch.setattr(builtin, "mixed_documents", lambda kind: mixed_documents(kind)[1:])
    assert "tokenize" in project.run(SELF, "tokenize").ran


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("t5", SELF, "decoder-only"),
        ("llama", {"data.test": "self"}, "data.train only"),
        ("llama", {"data.train": ["self", "self"]}, "raise data.self_tokens"),
    ],
)
def test_what_cannot_be_sampled_is_refused(new_project, family, changes, message):
    with pytest.raises(BitfoldError, match=message):
        new_project(family).run(changes, "resolve")
