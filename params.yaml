# Every key. docs/parameters.md explains them; `bitfold use` lists recipes.
seed: 0

model:
  name: HuggingFaceTB/SmolLM2-135M  # hub id or folder
  revision: null
  add_bos: null                # null: as the tokenizer does
  trust_remote_code: false
  chat_template: null          # a Jinja file, in place of the model's own template

data:
  train: builtin:last-letters  # file, folder, glob, hub:NAME:CONFIG:SPLIT, builtin, self, or a list
  validation: null             # null: held out from train
  test: null                   # null: when tuning, rows held out from train; else builtin:python-docs
  format: auto                 # text | completion | chat | cot
  seq_len: null                # null: 256 for text, and other rows whole
  validation_fraction: 0.05
  max_tokens: null             # stop reading each split here
  self_tokens: 10240           # how many the model samples for `train: self`
  rows: null                   # train on these row indices only: a list or a file
  preset: chain_of_thought     # chain_of_thought | answer_only
  columns:                     # null: found by the usual names
    text: null
    prompt: null
    input: null
    completion: null
    messages: null
    system: null
    question: null
    rationale: null
    answer: null
    teacher_answer: null
  encoding: null               # of files that are not Unicode, such as cp1251
  quoting: auto                # of tables: csv, or none if quotes are part of the text

quant:
  bits: null                   # 1, 1.58, 2 to 8, or 16 for float; null: 4, or for gguf the size of Q4_K_M
  type: null                   # in place of bits, such as IQ4_XS or Q4_K for gguf, or FP8 or NVFP4
  target_bits: null            # such as 3.5: a mean, under which each layer gets its own bits
  max_mb: null                 # the size of the first export, under which each matrix gets its type
  preset: null                 # such as Q4_K_M: a GGUF of the size that llama-quantize makes
  fit_gb: null                 # the largest GGUF that llama.cpp runs in this memory
  fit_context: null            # with so many tokens; null: 8192
  group_size: 64               # null: per output channel; tensor: one scale a layer
  symmetric: true
  grid: auto                   # integer | midrise
  range: auto                  # minmax | lp | signed | paretoq
  range_p: 2.4
  percentile: 100
  layers: []                   # such as [{match: down_proj, bits: 8}, {match: embeddings, bits: 8}]
  act_bits: null
  act_symmetric: auto
  kv_bits: null
  kv_type: null                # FP8 is the only cache that vLLM takes
  queries: true
  act_range: dynamic           # dynamic | static | learned

calibrate:
  samples: auto                # or a count: only so many rows of data.train
  tokens: 4096                 # null goes by the model's width, and on a CPU by the cost too
  own_text: true               # add built-in text and the model's own to data.train
  init: guided                 # rtn | gptq | guided
  damping: null                # null: 0.01 for gptq, and by the evidence for guided
  drift: auto                  # true | false; auto: guided corrects it below 3.5 bits
  precision: auto              # float32; of the backward pass for guided and for budgets
  storage: auto                # fixed | integer | float32 | float16 | bfloat16
  sparsity: 0.95
  block_size: 64
  partitions: 8
  importance: sylva            # sylva | magnitude | random

train:
  method: sparse               # auto | none | full | lora | qlora | sparse | qat | lr_qat | sparse_qat | scales
  loss: auto                   # ce learns from the data; distill stays like the original
  rule: plain                  # plain | sam | nso
  also: null                   # any of head, norms, embeddings; null: the method's own choice
  lr: 2.0e-3                   # null: the method's own default
  steps: 128                   # null: one epoch when tuning; else by the start and the bits
  epochs: null                 # if set, in place of steps
  batch_size: 4
  grad_accum: 1
  checkpoint_every: 50
  processes: 1                 # they share each batch
  accelerate_config: null      # a file, for FSDP2 or several machines

  rank: null                   # null: 32 for lr_qat, 16 for lora and qlora
  alpha: null                  # null: the rank
  adapter_init: normal         # normal | kaiming | loftq
  centring: null               # null: 0.5 if a guided start is distilled, else 0
  dropout: 0.0
  bias: none                   # none | lora_only | all
  targets: null                # layer patterns; null: every linear layer of the blocks
  scales: log                  # log | linear | fixed
  scale_lr: null
  scale_decay: 0.0
  also_lr: null

  schedule: linear             # linear | cosine | constant
  warmup: 0.1                  # a share of the steps
  warmup_steps: null           # if set, in place of that
  final_lr_fraction: 0.0
  betas: [0.9, 0.95]
  eps: 1.0e-8
  weight_decay: 0.0
  clip: 1.0
  sam:
    rho: 0.05
    variant: plain             # plain | adaptive | unnormalized
  nso:
    sigma: 0.01
    draws: 1
    clean_weight: 0.5
    two_point: false

  precision: auto              # float32 | bfloat16 | float16
  gradient_checkpointing: auto
  offload_optimizer: false
  teacher: auto                # cached | live

  validate_every: null         # null: up to three times a run, or each epoch
  validation_rows: 8           # null: all
  select_by: loss              # loss | accuracy | an lm-eval task
  stop_at: null
  keep_epochs: false
  start_from: null             # a copy of an earlier artifacts folder
  hessian_draws: 0
  tensorboard: false
  histograms: []               # any of weights, scales, activations

ptq:
  method: guided               # rtn | gptq | guided
  score_tuned: true            # after tuning in float, also score the model before it is rounded

perplexity:
  seq_len: 512
  max_windows: 2               # null: the whole split
  stride: null
  extra: []                    # such as [{name: long, seq_len: 2048}]
  chat:                        # for a model with a chat template
    answers: 32                # 0 leaves these figures out
    max_new_tokens: null       # null: 256, or 2048 for a model that thinks
    long_len: 4096
    must_end: true             # fail if its answers have stopped ending

lm_eval:
  tasks: [last_word]           # any of lm-eval's; [] skips the stage
  include_path: null
  limit: 50
  num_fewshot: null
  batch_size: 8
  files: {}                    # such as {piqa: data/piqa/valid.jsonl}

answers:
  limit: 64
  max_new_tokens: 40
  batch_size: 64
  kind: auto                   # number | choice | yes_no | text

export:
  formats: [compressed-tensors]  # also dense, gguf, mlx, peft, bitfold
  gguf_from: null              # a float GGUF of the model, for an architecture outside the table
  mmproj: null                 # your own projector for a vision model, to ship unchanged

gate:
  ignore: [answers.contains_answer, lm_eval.last_word.perplexity]  # figures that `bitfold gate` leaves out, such as lm_eval.piqa.*
  tolerances:                  # how much worse each figure may get; those not named here have defaults
    perplexity.perplexity: {relative: 0.08}
    perplexity.kl: {relative: 0.1, absolute: 1.0e-6}
    perplexity.top1_agreement: {absolute: 0.03}
    lm_eval.*.acc: {absolute: 0.16}
    answers.accuracy: {absolute: 0.2}
    ptq.bytes: {relative: 0.0}
    export.*.bytes: {relative: 0.001}
    export.*.max_weight_error: {absolute: 0.0}

resources:                     # what the run may use; null: what this machine has
  device: auto                 # or cpu, cuda, mps
  memory_gb: null
  gpu_gb: null
  disk_gb: null
