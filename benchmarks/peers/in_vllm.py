"""Print vLLM's log-probability of each token but the first: FOLDER DTYPE TOKENS_AS_JSON"""

import json
import os
import sys

# One process, which reports to nobody and listens only on this machine.
os.environ |= {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCHDYNAMO_DISABLE": "1",
}


def main() -> None:
    from vllm import LLM, SamplingParams

    folder, dtype, tokens = *sys.argv[1:3], json.loads(sys.argv[3])
    room = {"max_model_len": 512, "kv_cache_memory_bytes": 2**27, "gpu_memory_utilization": 0.1}
    model = LLM(folder, dtype=dtype, enforce_eager=True, **room)
    settings = SamplingParams(max_tokens=1, prompt_logprobs=0)
    (result,) = model.generate({"prompt_token_ids": tokens}, settings, use_tqdm=False)
    found = zip(tokens[1:], result.prompt_logprobs[1:], strict=True)
    print("RESULT", json.dumps([at[token].logprob for token, at in found]))


if __name__ == "__main__":
    main()
