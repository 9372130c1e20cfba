# NVFP4 weights and activations with an FP8 KV cache, for vLLM on Blackwell GPUs.
quant: {type: NVFP4, act_bits: 4, kv_type: FP8}
