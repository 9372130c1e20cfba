# ParetoQ's settings for Llama-3.2-1B (Liu et al. 2025), with C4 as the text. Not run at this size.
model: {name: meta-llama/Llama-3.2-1B, add_bos: false}
data:
  train: hub:allenai/c4:en
  test: hub:Salesforce/wikitext:wikitext-2-raw-v1
  seq_len: 2048
  max_tokens: 1000000000
quant: {bits: 2, group_size: null, range: paretoq}
calibrate: {init: rtn}
train:
  method: qat
  loss: ce
  scales: linear
  lr: 2.0e-5
  scale_lr: 2.0e-5
  schedule: cosine
  warmup: 0.0
  betas: [0.9, 0.999]
  epochs: 1
  batch_size: 2
  validate_every: 2000
  validation_rows: 128
  checkpoint_every: 2000
perplexity: {seq_len: 1024, max_windows: null}
