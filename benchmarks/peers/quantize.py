"""Quantize a model with a peer, and save its weights in float32."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

GROUP_SIZE = 64
HEADS = ["lm_head", "embed_out"]


def auto_round(model: Any, tokenizer: Any, windows: torch.Tensor, options: Any) -> None:
    grid = {"bits": options.bits, "group_size": GROUP_SIZE, "sym": True}
    extended = options.bits == 2  # as its README advises
    tune_rounding(model, tokenizer, windows, int(options.setting), **grid, enable_alg_ext=extended)


def tune_rounding(
    model: Any, tokenizer: Any, windows: torch.Tensor, iterations: int, **scheme: Any
) -> None:
    from auto_round import AutoRound

    AutoRound(
        model,
        tokenizer,
        **scheme,
        iters=iterations,
        dataset=[window[None] for window in windows],
        nsamples=len(windows),
        seqlen=windows.shape[1],
        batch_size=2,
        device_map="cpu",
        amp=False,  # The protocol computes in float32.
        low_cpu_mem_usage=False,
        enable_torch_compile=False,
    ).quantize()


def llm_compressor(model: Any, tokenizer: Any, windows: torch.Tensor, options: Any) -> None:
    from llmcompressor.modifiers.gptq import GPTQModifier

    weights = {
        "num_bits": options.bits,
        "type": "int",
        "symmetric": True,
        "strategy": "group",
        "group_size": GROUP_SIZE,
        "observer": options.setting,
    }
    groups = {"blocks": {"targets": ["Linear"], "weights": weights}}
    run_recipe(model, tokenizer, windows, [GPTQModifier(config_groups=groups, ignore=HEADS)], 4)


def run_recipe(
    model: Any, tokenizer: Any, windows: torch.Tensor, recipe: list[Any], batch_size: int
) -> None:
    from datasets import Dataset
    from llmcompressor import oneshot

    rows = {"input_ids": windows.tolist(), "attention_mask": torch.ones_like(windows).tolist()}
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=Dataset.from_dict(rows),
        recipe=recipe,
        num_calibration_samples=len(windows),
        max_seq_length=windows.shape[1],
        batch_size=batch_size,
    )


PEERS = {"auto-round": auto_round, "llm-compressor": llm_compressor}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("setting", help="AutoRound's iterations, or llm-compressor's observer")
    parser.add_argument("bits", type=int)
    parser.add_argument("model")
    parser.add_argument("windows", type=Path)
    parser.add_argument("output", type=Path)
    options = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    names = list(model.state_dict())
    windows = torch.tensor(json.loads(options.windows.read_text()))
    PEERS[options.peer](model, AutoTokenizer.from_pretrained(options.model), windows, options)
    # Both leave the rounded values in the stock layers, beside tensors of their own.
    state = model.state_dict()
    save_file({name: state[name].clone() for name in names}, options.output)


if __name__ == "__main__":
    main()
