"""The plain command for MLX, beside `mlx_lm.convert -q`: python -m benchmarks.macs"""

import argparse
from pathlib import Path

import mlx_lm

import bitfold
from benchmarks.tables import publish, source
from bitfold.machine import prepare_process
from bitfold.models.hub import download
from bitfold.run.judge import judge


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--test", default="hub:Salesforce/wikitext:wikitext-2-raw-v1:test")
    parser.add_argument("--work", type=Path, default=Path("runs/macs"))
    options = parser.parse_args()
    prepare_process()
    theirs, ours = options.work / "theirs", options.work / "ours"
    if not theirs.exists():
        mlx_lm.convert(str(download(options.model, None, False)), str(theirs), quantize=True)
    mb = (theirs / "model.safetensors").stat().st_size / 1e6
    bitfold.quantize(options.model, ours, {"quant": {"max_mb": mb}, "export": {"formats": ["mlx"]}})

    test = {"data": {"test": source(options.test)}}
    found = judge(options.model, [str(theirs), str(ours)], test).candidates
    kls = [
        [
            file["chat"]["kl"],
            file["kl"],
            *(file["chat"][k]["kl"] for k in ("code", "languages", "long")),
        ]
        for file in found
    ]
    rows = [
        [name, f"{file['bytes'] / 1e6:.2f}", *(f"{kl:.3f}" for kl in row)]
        for name, file, row in zip(("mlx_lm.convert -q", "bitfold"), found, kls, strict=True)
    ]
    rows.append(["as a share", "", *(f"{b / a:.2f}" for a, b in zip(*kls, strict=True))])
    publish("macs", ["File", "MB", "Chat", "WikiText", "Code", "Languages", "Long"], rows)


if __name__ == "__main__":
    main()
