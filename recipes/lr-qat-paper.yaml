# LR-QAT's settings for Llama-2-7B (Bondarenko et al. 2024). Not run at this size.
model: {name: meta-llama/Llama-2-7b-hf}
data:
  train: hub:DKYoon/SlimPajama-6B
  test: hub:Salesforce/wikitext:wikitext-2-raw-v1
  seq_len: 1024
  max_tokens: 350000000
quant: {bits: 4, group_size: 128, range: lp, range_p: 4}
calibrate: {init: rtn, storage: fixed}
train:
  method: lr_qat
  loss: ce
  rank: 32
  alpha: 1
  adapter_init: kaiming
  lr: 1.0e-3
  scales: linear
  scale_lr: 1.0e-5
  steps: 10000
  batch_size: 1
  grad_accum: 32
  gradient_checkpointing: true
  validate_every: 500
  validation_rows: 128
perplexity: {seq_len: 2048, max_windows: null}
lm_eval:
  tasks: [boolq, piqa, winogrande, arc_easy, arc_challenge, hellaswag]
  limit: null
