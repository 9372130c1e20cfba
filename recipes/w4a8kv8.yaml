# 4-bit weights, with 8-bit activations and KV cache.
quant: {bits: 4, act_bits: 8, kv_bits: 8}
