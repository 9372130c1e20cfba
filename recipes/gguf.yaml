# Q4_0 blocks and Q8_0 embeddings, for llama.cpp.
quant:
  bits: 4
  group_size: 32
  layers: [{match: embeddings, bits: 8}]
export: {formats: [gguf]}
