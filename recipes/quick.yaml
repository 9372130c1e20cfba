# A first look on a CPU: little calibration, no training, and short tests.
calibrate: {samples: auto, tokens: 8192}
train: {method: none}
perplexity:
  max_windows: 4
  chat: {answers: 12, max_new_tokens: 128, long_len: 1024}
lm_eval: {tasks: []}
