"""Time a peer's training step, or a plain perplexity loop, and print the figures as JSON."""

import argparse
import json
import re
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

STEPS, BATCH = 8, 2


def torchao_qat(model: Any) -> Any:
    from torchao.quantization import quantize_
    from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

    weights = IntxFakeQuantizeConfig(torch.int4, group_size=64, is_symmetric=True)
    quantize_(model.base_model, QATConfig(weight_config=weights, step="prepare"))
    return model


def peft_lora(model: Any) -> Any:
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=32, lora_alpha=32, target_modules="all-linear"))


def train(model: Any, windows: torch.Tensor) -> dict[str, float]:
    trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer, seconds = torch.optim.AdamW(trained, lr=1e-5, fused=True), []
    for batch in windows.split(BATCH)[:STEPS]:
        started = time.perf_counter()
        model(input_ids=batch, labels=batch, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - started)
    return {"seconds": statistics.median(seconds)}


@torch.no_grad()
def perplexity(model: Any, windows: torch.Tensor) -> dict[str, float]:
    started = time.perf_counter()
    losses = [model(row, labels=row, use_cache=False).loss for row in windows.split(1)]
    seconds = time.perf_counter() - started
    return {"seconds": seconds, "perplexity": float(torch.stack(losses).mean().exp())}


TRAINERS = {"torchao": torchao_qat, "peft": peft_lora}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=[*TRAINERS, "transformers"])
    parser.add_argument("model")
    parser.add_argument("windows", type=Path)
    options = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    windows = torch.tensor(json.loads(options.windows.read_text()))
    if options.peer in TRAINERS:
        figures = train(TRAINERS[options.peer](model), windows)
    else:
        figures = perplexity(model, windows)
    peak = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]
    print(json.dumps(figures | {"bytes": 1024 * int(peak)}))


if __name__ == "__main__":
    main()
