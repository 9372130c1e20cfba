"""AutoRound's GGUF, with the types that it chooses itself for a mean width."""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

from auto_round import AutoRound
from transformers import AutoTokenizer

SCHEMES = "GGUF:Q2_K_S", "GGUF:Q3_K_S", "GGUF:Q4_K_S", "GGUF:Q5_K_S"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bits", type=float)
    parser.add_argument("model")
    parser.add_argument("windows", type=Path)
    parser.add_argument("output", type=Path)
    options = parser.parse_args()
    windows = json.loads(options.windows.read_text())
    with tempfile.TemporaryDirectory() as folder:
        # It chooses types only from a file of texts, which it cuts to length or drops if short.
        texts = AutoTokenizer.from_pretrained(options.model).batch_decode([w * 2 for w in windows])
        Path(folder, "texts.json").write_text(json.dumps(texts))
        AutoRound(
            options.model,
            schemes=SCHEMES,
            bits=options.bits,
            iters=0,  # as its README advises for GGUF
            dataset=f"{folder}/texts.json",
            nsamples=len(windows),
            seqlen=len(windows[0]),
            device_map="cpu",
            model_dtype="fp32",  # Few CPUs are fast in bfloat16.
            amp=False,
            low_cpu_mem_usage=False,
            enable_torch_compile=False,
        ).quantize_and_save(folder, format="gguf:q4_k_s")
        (file,) = Path(folder).rglob("*.gguf")
        shutil.move(file, options.output)


if __name__ == "__main__":
    main()
