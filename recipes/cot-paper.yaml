# Chain-of-thought fine-tuning (Ho et al. 2023) of flan-t5-base with LoRA, on GSM8K. Not run at this size.
model: {name: google/flan-t5-base}
data: {train: "hub:openai/gsm8k:main", test: "hub:openai/gsm8k:main", seq_len: 512}
train:
  method: lora                 # The authors' other modes: qlora, full, and none with also: [head]
  rank: 4
  alpha: 32
  dropout: 0.1
  bias: lora_only
  lr: 3.0e-4
  weight_decay: 1.0e-4
  epochs: 20
  batch_size: 8
  select_by: accuracy
  validation_rows: null
perplexity: {max_windows: null}
lm_eval: {tasks: []}
answers: {limit: null, max_new_tokens: 512}
