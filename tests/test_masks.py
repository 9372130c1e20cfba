"""Sylva's hierarchical algebra against dense algebra."""

import pytest
import torch
from torch.nn.functional import cross_entropy

from bitfold.config.jobs import Masking
from bitfold.methods.hierarchical import Hierarchical
from bitfold.methods.masks import block_scores, choose_masks, top_blocks
from tests.tiny import make_model


def cut(matrix, depth):
    if depth == 0 or len(matrix) < 2:
        return matrix
    half = len(matrix) // 2
    u, s, vh = torch.linalg.svd(matrix[:half, half:])
    result = torch.block_diag(
        cut(matrix[:half, :half], depth - 1), cut(matrix[half:, half:], depth - 1)
    )
    result[:half, half:] = s[0] * torch.outer(u[:, 0], vh[0])
    result[half:, :half] = result[:half, half:].T
    return result


@pytest.mark.parametrize(
    ("samples", "width", "partitions"),
    [(40, 16, 0), (40, 16, 2), (6, 37, 3), (9, 576, 8), (3, 8, 8)],
)
def test_the_hierarchy_equals_dense_algebra(samples, width, partitions):
    torch.manual_seed(width)
    rows = torch.randn(samples, width, dtype=torch.float64) + 0.5
    hierarchy, dense = Hierarchical(rows, partitions), cut(rows.T @ rows, partitions)
    vectors = torch.randn(5, width, dtype=torch.float64)
    torch.testing.assert_close(hierarchy.quadratic(vectors), (vectors @ dense * vectors).sum(1))
    diagonal, shift = hierarchy.inverse_diagonal()
    damped = dense + shift * torch.eye(width)
    assert torch.linalg.eigvalsh(damped).min() > 0
    torch.testing.assert_close(diagonal, damped.inverse().diagonal(), rtol=1e-5, atol=0)


def test_an_indefinite_cut_gets_more_damping():
    torch.manual_seed(0)
    rows = torch.randn(3, 32, dtype=torch.float64)
    lowest = torch.linalg.eigvalsh(cut(rows.T @ rows, 4)).min()
    diagonal, shift = Hierarchical(rows, 4).inverse_diagonal()
    assert -shift < lowest < -0.01 * rows.square().sum(0).mean()
    assert (diagonal > 0).all()


def dense_scores(inputs, grad_outputs, gradient, size):
    def inverse_diagonal(matrix):
        return (
            (matrix + 0.01 * matrix.diagonal().mean() * torch.eye(len(matrix))).inverse().diagonal()
        )

    a, g, d = (x.double() for x in (inputs.T @ inputs, grad_outputs.T @ grad_outputs, gradient))
    p, u = (
        (d.T @ g @ d).diagonal() / inverse_diagonal(a),
        (d @ a @ d.T).diagonal() / inverse_diagonal(g),
    )
    return torch.outer(u, p).unflatten(1, (-1, size)).unflatten(0, (-1, size)).sum((1, 3))


def test_scores_without_partitions_equal_the_dense_formula():
    torch.manual_seed(0)
    operands = torch.randn(20, 12), torch.randn(20, 8), torch.randn(8, 12)
    torch.testing.assert_close(
        block_scores(*operands, 4, 0), dense_scores(*operands, 4), rtol=1e-4, atol=0
    )


def test_masks_come_from_the_models_own_gradients():
    model, name = make_model().requires_grad_(False), "model.layers.0.mlp.down_proj"
    rows = [(torch.randint(300, (12,)).tolist(), None) for _ in range(5)]
    masking = Masking(layers=[name], sparsity=0.75, block_size=8, partitions=0, importance="sylva")
    mask = choose_masks(model, masking, rows, 0, torch.device("cpu"))[name]

    layer, inputs, grad_outputs = model.requires_grad_().get_submodule(name), [], []
    layer.register_forward_pre_hook(lambda _, args: inputs.append(args[0][0].detach().mean(0)))
    layer.register_full_backward_hook(lambda _, __, out: grad_outputs.append(out[0][0].mean(0)))
    for ids, _ in rows:
        cross_entropy(model(torch.tensor([ids])).logits[0, :-1], torch.tensor(ids[1:])).backward()
    scores = dense_scores(torch.stack(inputs), torch.stack(grad_outputs), layer.weight.grad, 8)
    assert mask.equal(scores >= scores.flatten().topk(32).values[-1])


def test_a_layer_keeps_at_least_one_block():
    assert top_blocks(torch.tensor([[1.0, 3.0], [2.0, 0.0]]), 0.99).nonzero().tolist() == [[0, 1]]
