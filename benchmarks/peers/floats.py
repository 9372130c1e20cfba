"""Quantize a model to FP8 or FP4 with llm-compressor, and save its folder."""

import argparse
import json
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform.awq import AWQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.peers.quantize import HEADS, run_recipe, tune_rounding


def modifiers(recipe: str, preset: str) -> list[Any]:
    name, _, weights_only = preset.partition(" ")
    scheme = preset_name_to_scheme(name, ["Linear"])
    if weights_only:
        scheme.input_activations = None
    if "GPTQ" in recipe:  # Its searches for a scale, which weigh each column by its inputs.
        scheme.weights.observer = "nvfp4_expanded_imatrix" if "FP4" in name else "imatrix_mse"
    own = {"config_groups": {"blocks": scheme}, "ignore": HEADS}
    known = {
        "nearest": lambda: QuantizationModifier(**own),
        "GPTQ": lambda: GPTQModifier(**own),
        "AWQ": AWQModifier,
    }
    return [known[step]() for step in recipe.split(" + ")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", help="such as 'AWQ + GPTQ', or 'AutoRound, 50 iterations'")
    parser.add_argument("preset", help="of compressed-tensors, with ' weights' for those alone")
    parser.add_argument("model")
    parser.add_argument("windows", type=Path)
    parser.add_argument("output", type=Path)
    options = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    windows = torch.tensor(json.loads(options.windows.read_text()))
    if options.recipe.startswith("AutoRound"):
        # llm-compressor's modifier for it takes FP4 only with activations, so this is AutoRound
        # itself. It leaves the rounded values in the stock layers, and wraps those of NVFP4.
        scheme, names = options.preset.removesuffix("A16"), list(model.state_dict())
        iterations = int(options.recipe.split()[1])
        tune_rounding(model, tokenizer, windows, iterations, scheme=scheme, act_bits=16)
        stock = AutoModelForCausalLM.from_config(model.config)
        state = {key.replace(".orig_layer", ""): own for key, own in model.state_dict().items()}
        stock.load_state_dict({name: state[name] for name in names})
        stock.save_pretrained(options.output)
        return
    # AWQ pins memory, which fails where there is no GPU.
    with patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor):
        run_recipe(model, tokenizer, windows, modifiers(options.recipe, options.preset), 4)
    model.save_pretrained(options.output, save_compressed=True)
    tokenizer.save_pretrained(options.output)


if __name__ == "__main__":
    main()
