# Sylva's settings for LLaMA-7B (Mu et al. 2024), chosen by 5-shot MMLU, on Guanaco. Not run at this size.
model: {name: huggyllama/llama-7b}
data:
  train: hub:timdettmers/openassistant-guanaco
  test: hub:Salesforce/wikitext:wikitext-2-raw-v1
  seq_len: 512
quant: {bits: 16}
calibrate: {samples: 128, partitions: 8, block_size: 64, sparsity: 0.95}
train:
  method: sparse
  targets: [self_attn]
  lr: 2.0e-4
  betas: [0.9, 0.999]
  eps: 1.0e-6
  clip: null
  warmup_steps: 100
  epochs: 3
  batch_size: 1
  grad_accum: 16
  select_by: mmlu
lm_eval: {tasks: [mmlu], num_fewshot: 5, limit: null}
export: {formats: [dense]}
