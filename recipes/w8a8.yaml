# 8-bit integer weights and activations, for vLLM.
quant: {bits: 8, group_size: null, act_bits: 8}
