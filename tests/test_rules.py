"""Losses, gradient rules and schedules, against torch and against sums done by hand."""

import math

import pytest
import torch
from torch.nn.functional import cross_entropy, kl_div

from bitfold.config.params import TrainParams
from bitfold.models.head import Head
from bitfold.train.loss import summed_loss
from bitfold.train.lr import rate_factors
from bitfold.train.sam import RULES, hessian_trace

CURVATURE = torch.tensor([1.0, 2.0])
START = [3.0, 2.0]  # where the gradient of ½·Σ c·w² is [3, 4], of length 5


def run_rule(**settings):
    weights, visited = torch.tensor(START, requires_grad=True), []

    def replay(share):
        visited.append(weights.detach().clone())
        loss = (CURVATURE * weights**2).sum() / 2
        (share * loss).backward()
        return loss.item()

    train = TrainParams.model_validate(settings)
    RULES[train.rule](replay, [weights], train, torch.Generator().manual_seed(0))
    assert weights.tolist() == START
    return weights.grad.tolist(), visited


@pytest.mark.parametrize(
    ("variant", "expected"),
    [
        ("plain", [3.3, 2 * 2.4]),
        ("unnormalized", [4.5, 2 * 4.0]),
        ("adaptive", [3 + 0.5 * 27 / math.sqrt(145), 2 * (2 + 0.5 * 16 / math.sqrt(145))]),
    ],
)
def test_sam_on_a_quadratic(variant, expected):
    assert run_rule(rule="sam", sam={"rho": 0.5, "variant": variant})[0] == pytest.approx(expected)


def test_nso_on_a_quadratic():
    generator = torch.Generator().manual_seed(0)
    noise = sum(torch.empty(2).normal_(generator=generator) for _ in range(2)) / 2
    gradient, visited = run_rule(rule="nso", nso={"sigma": 0.3, "draws": 2, "clean_weight": 0.25})
    expected = torch.tensor([3.0, 4.0]) + 0.75 * CURVATURE * 0.3 * noise
    assert gradient == pytest.approx(expected.tolist())
    assert len(visited) == 3


def test_two_point_noise_cancels_on_a_quadratic_and_skips_the_clean_pass():
    gradient, visited = run_rule(
        rule="nso", nso={"sigma": 0.3, "clean_weight": 0, "two_point": True}
    )
    assert gradient == pytest.approx([3, 4])
    assert [point.tolist() != START for point in visited] == [True, True]


def test_the_hessians_trace_of_a_quadratic():
    weights = torch.tensor(START, dtype=torch.float64, requires_grad=True)

    def replay(share):
        (share * (CURVATURE * weights**2).sum() / 2).backward()

    assert hessian_trace(replay, [weights], 3, torch.Generator()) == pytest.approx(3)


@pytest.mark.parametrize("distil", [False, True])
def test_the_chunked_loss_equals_torchs(distil, monkeypatch):
    monkeypatch.setattr(Head, "tokens_per_chunk", 3)
    torch.manual_seed(0)
    sources = [torch.randn(shape, requires_grad=True) for shape in ((8, 5), (11, 5), (11,))]
    hidden, weight, bias = sources
    head, logits = Head(weight, bias, 0.5, 2.0), 2 * torch.tanh((hidden @ weight.T + bias) / 4)
    if distil:
        teacher, states = Head(torch.randn(11, 5), None, 1.0, None), torch.randn(8, 5)
        ours = summed_loss(hidden, head, states, teacher)
        wanted = (states @ teacher.weight.T).softmax(-1)
        theirs = kl_div(logits.log_softmax(-1), wanted, reduction="sum")
    else:
        targets = torch.randint(11, (8,))
        ours, theirs = (
            summed_loss(hidden, head, targets),
            cross_entropy(logits, targets, reduction="sum"),
        )
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss / 3, sources) for loss in (ours, theirs)))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"schedule": "linear"}, [0.5, 1, 2 / 3, 1 / 3]),
        ({"schedule": "cosine"}, [0.5, 1, 0.75, 0.25]),
        ({"schedule": "constant"}, [0.5, 1, 1, 1]),
        ({"schedule": "linear", "warmup": 0, "final_lr_fraction": 0.2}, [1, 0.8, 0.6, 0.4]),
        ({"schedule": "constant", "warmup_steps": 8}, [1 / 8, 2 / 8, 3 / 8, 4 / 8]),
    ],
)
def test_schedules(settings, expected):
    assert rate_factors(TrainParams(**{"warmup": 0.5} | settings), 4) == pytest.approx(expected)
