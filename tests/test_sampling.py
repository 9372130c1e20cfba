"""The sampler, the built-in prompts, and the source `self`."""

from itertools import islice

import pytest
import torch

from bitfold.data import builtin
from bitfold.data.builtin import MIX_KINDS, mixed_documents
from bitfold.data.prompts import KINDS, Prompter, prompts
from bitfold.data.sampler import batches, continuations
from bitfold.errors import BitfoldError
from bitfold.models.head import draw_tokens
from bitfold.models.lazy import with_bfloat16_products
from bitfold.models.load import open_model
from bitfold.models.sampling import Script, sample
from tests.solving import REF
from tests.tiny import CHAT_TEMPLATE, VOCABULARY, make_model, make_tokenizer

SELF = {"data": {"train": "self", "self_tokens": 640}}


def test_tokens_are_drawn_in_proportion():
    probabilities = torch.tensor([0.0, 0.5, 0.0, 0.125, 0.375, 0.0])
    drawn = draw_tokens(probabilities.expand(64, -1), torch.arange(64) / 64)
    assert (drawn.bincount(minlength=6) / 64).equal(probabilities)


@pytest.mark.parametrize(
    "family", ["llama", "mistral", "gpt2", "bloom", "mixtral", "qwen3_5", "gemma4_text", "lfm2"]
)
def test_each_drawn_token_follows_the_stock_model_without_a_cache(family):
    model = make_model(family)
    stated = model.generation_config
    scripts = [
        Script([[0, 5, 6]], seed=0),
        Script([[0, 7, 8, 9, 9], [4, 4]], seed=1, temperature=0.5, longest_answer=9, closing=[2]),
    ]
    for script, row in zip(scripts, sample(model, scripts, 24, (), VOCABULARY), strict=True):
        tokens, drawn = torch.tensor([row.tokens]), torch.tensor(row.drawn[1:])
        assert tokens.shape == (1, 24)
        probabilities = (
            model(tokens, use_cache=False).logits[0, :-1] / script.temperature
        ).softmax(-1)
        upper = probabilities.cumsum(-1).gather(1, tokens.T[1:])[:, 0]
        lower = upper - probabilities.gather(1, tokens.T[1:])[:, 0]
        draws = torch.rand(24, generator=torch.Generator().manual_seed(script.seed))[1:]
        assert ((lower - 1e-5 <= draws) & (draws <= upper + 1e-5))[drawn].all()
    assert (row.tokens[:5], row.tokens[14:17]) == ([0, 7, 8, 9, 9], [2, 4, 4])
    assert row.drawn == [False] * 5 + [True] * 9 + [False] * 3 + [True] * 7
    assert model.generation_config is stated


def test_an_answer_ends_at_a_stop_or_is_cut():
    model, stops = make_model(), range(VOCABULARY // 4)
    scripts = [Script([[1, 5], [6, 7]], seed, longest_answer=3) for seed in range(32)]
    rows = sample(model, scripts, 64, stops, VOCABULARY)
    for row in rows:
        second = row.drawn.index(False, 2)
        assert row.tokens[second : second + 2] == [6, 7]
        for answer in row.tokens[2:second], row.tokens[second + 2 :]:
            assert not set(answer[:-1]) & set(stops)
            assert answer[-1] in stops or len(answer) == 3
        assert row.ended == (row.tokens[-1] in stops)
    assert 0 < sum(row.ended for row in rows) < len(rows)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_products_in_bfloat16_give_nearly_the_same_logits(model_folder, family):
    ref, tokens = (
        REF.model_copy(update={"name": str(model_folder(family))}),
        torch.arange(40).view(2, 20),
    )
    expected, found = (
        open_model(ref)(tokens).logits,
        with_bfloat16_products(open_model(ref), torch.device("cpu"), None)(tokens).logits,
    )
    assert 0 < (found - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize(
    ("family", "in_16_bits", "itemsize"),
    [("llama", False, 4), ("llama", True, 2), ("gemma2", True, 3)],  # Every other layer slides.
)
def test_batches_keep_the_cache_within_its_bytes(family, in_16_bits, itemsize):
    config, scripts = make_model(family).config, [Script([[1]], seed) for seed in range(11)]
    numbers = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    parts = list(batches(scripts, 20, config, 5 * 20 * numbers * itemsize, in_16_bits))
    assert list(map(len, parts)) == [3, 4, 4]
    assert [script for part in parts for script in part] == scripts


def chats(template=CHAT_TEMPLATE, count=24):
    """The text of each chat, had the model said Yes to everything."""
    tokenizer = make_tokenizer(template)
    scripts = list(islice(Prompter(tokenizer, 0).chats(), count))
    return scripts, ["Yes<|end|>".join(tokenizer.batch_decode(s.prompts)) for s in scripts]


def test_chats_read_as_the_template_writes_them_and_have_every_kind():
    scripts, texts = chats()
    for script, text in zip(scripts, texts, strict=True):
        parts = (
            turn.removesuffix("<|end|>\n").split("\n", 1) for turn in text.split("<|start|>")[1:-1]
        )
        turns = [{"role": role, "content": content} for role, content in parts]
        assert sum(turn["role"] == "user" for turn in turns) == len(script.prompts)
        assert text == make_tokenizer().apply_chat_template(
            turns, tokenize=False, add_generation_prompt=True
        )
    openings = "".join(text.partition("Yes<|end|>")[0] for text in texts)
    for kind in (*KINDS, "systems", "tool_requests"):
        assert any(prompt in openings for prompt in prompts()[kind]), kind
    assert "get_forecast" in openings
    asked = {prompt for kind in KINDS for prompt in prompts()[kind]}
    assert not asked & set(prompts()["held_out"])


def test_a_template_with_no_system_turn_gets_that_text_from_the_user():
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    text = "".join(chats(refusal + CHAT_TEMPLATE)[1])
    assert "<|start|>system" not in text
    assert "get_forecast" in text and any(system in text for system in prompts()["systems"])


def test_a_template_that_takes_tools_gets_them():
    text = "".join(
        chats("{% if tools %}Tools: {{ tools[0].function.name }}{% endif %}" + CHAT_TEMPLATE)[1]
    )
    assert "Tools: get_forecast" in text and prompts()["tool_system"] not in text


def test_a_model_that_can_think_does_so_in_half_of_the_chats_and_is_not_cut_there():
    scripts, texts = chats(CHAT_TEMPLATE + "{% if enable_thinking %}<think>{% endif %}")
    thinking = [text.endswith("<think>") for text in texts]
    assert sum(thinking) == len(texts) // 2
    assert [script.longest_answer is None for script in scripts] == thinking


def test_the_prompts_do_not_change_with_the_day():
    assert chats("{{ strftime_now('%Y-%m-%d') }}" + CHAT_TEMPLATE)[1][0].startswith("2025-01-15")


def test_samples_open_as_every_kind_of_text():
    tokenizer = make_tokenizer()
    texts = [tokenizer.decode(s.prompts[0][1:]) for s in islice(continuations(tokenizer, 0, 0), 9)]
    assert len(set(texts)) == 9
    for kind in MIX_KINDS:
        starts = tuple(text.rstrip("\ufffd") for text in texts)
        assert any(document.startswith(starts) for document in mixed_documents(kind)), kind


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
