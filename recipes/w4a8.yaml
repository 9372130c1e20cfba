# 4-bit weights and 8-bit integer activations, for vLLM.
quant: {bits: 4, act_bits: 8}
