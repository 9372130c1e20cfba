"""llm-compressor's GPTQ as its own example runs it, from a folder to a compressed one."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.peers.quantize import run_recipe

WINDOW, WINDOWS_PER_BATCH = 2048, 4  # Its example takes one at a time, which is slower.


def main() -> None:
    from llmcompressor.modifiers.gptq import GPTQModifier

    source, output, tokens = sys.argv[1:]
    model = AutoModelForCausalLM.from_pretrained(source, dtype="auto")
    tokenizer = AutoTokenizer.from_pretrained(source)
    windows = torch.randint(len(tokenizer), (int(tokens) // WINDOW, WINDOW))
    recipe = GPTQModifier(targets="Linear", scheme="W4A16", ignore=["lm_head"])
    run_recipe(model, tokenizer, windows, [recipe], WINDOWS_PER_BATCH)
    model.save_pretrained(output, save_compressed=True)


if __name__ == "__main__":
    main()
