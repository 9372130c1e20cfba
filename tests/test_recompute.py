"""Elementwise activations that backward works out again."""

import weakref
from contextlib import nullcontext

import pytest
import torch

from bitfold.train.recompute import recomputing_elementwise
from tests.tiny import VOCABULARY, make_model


@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "gpt_neox", "phi3", "qwen3_5"])
def test_gradients_have_the_bits_of_plain_autograd(family, narrow):
    model, tokens = make_model(family), torch.randint(VOCABULARY, (2, 16))

    def gradients(context):
        with context, torch.autocast("cpu", torch.bfloat16, narrow):
            loss = model(input_ids=tokens, use_cache=False).logits.square().mean()
        return torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)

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
