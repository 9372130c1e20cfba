# FP8 weights and activations, for vLLM on GPUs from Ada and Hopper on.
quant: {type: FP8, act_bits: 8}
