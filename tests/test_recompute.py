"""Elementwise activations that backward works out again."""

import weakref
from contextlib import nullcontext

import pytest
import torch

from bitfold.train.recompute import recomputing_elementwise
from tests.tiny import VOCABULARY, make_model


@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "gpt_neox", "phi3", "qwen3_5"])
@pytest.mark.parametrize("norms_train", [True, False])
def test_gradients_have_the_bits_of_plain_autograd(family, narrow, norms_train):
    model, tokens = make_model(family), torch.randint(VOCABULARY, (2, 16))
    for parameter in (own for own in model.parameters() if own.ndim == 1):
        parameter.data += torch.randn_like(parameter) / 10
        parameter.requires_grad_(norms_train)
    trained = [own for own in model.parameters() if own.requires_grad]

    def gradients(context):
        with context, torch.autocast("cpu", torch.bfloat16, narrow):
            loss = model(input_ids=tokens, use_cache=False).logits.square().mean()
        return torch.autograd.grad(loss, trained, materialize_grads=True)

    plain, ours = gradients(nullcontext()), gradients(recomputing_elementwise())
    torch.testing.assert_close(ours, plain, atol=0, rtol=0)


@pytest.mark.parametrize(("context", "kept"), [(nullcontext, 2), (recomputing_elementwise, 0)])
def test_a_gated_mlp_keeps_neither_its_activation_nor_its_product(context, kept):
    mlp, seen = make_model().model.layers[0].mlp, []

    def watch(tensor):
        seen.append(weakref.ref(tensor.untyped_storage()))

    mlp.act_fn.register_forward_hook(lambda _, __, output: watch(output))
    mlp.down_proj.register_forward_pre_hook(lambda _, args: watch(args[0]))
    with context():
        output = mlp(torch.randn(2, 8, 64))
    assert sum(storage() is not None for storage in seen) == kept
    assert output.grad_fn is not None


@pytest.mark.parametrize(
    ("context", "kept"), [(nullcontext, True), (recomputing_elementwise, False)]
)
def test_the_output_of_a_frozen_norm_is_not_kept(context, kept):
    block = make_model().model.layers[0]
    with context():
        normed = block.input_layernorm.requires_grad_(False)(torch.randn(2, 8, 64).requires_grad_())
        output, storage = block.mlp(normed), weakref.ref(normed.untyped_storage())
    del normed
    assert (storage() is not None) == kept
    assert output.grad_fn is not None
