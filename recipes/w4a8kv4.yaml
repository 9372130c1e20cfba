# 4-bit weights and KV cache, with 8-bit activations. Only bitfold's own format can say this.
quant: {bits: 4, act_bits: 8, kv_bits: 4}
export: {formats: [bitfold]}
