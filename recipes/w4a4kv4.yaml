# 4-bit weights, activations and KV cache.
quant: {bits: 4, act_bits: 4, kv_bits: 4}
