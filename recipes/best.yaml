# The least KL for the time: the guided solver, then a short distillation of scales and norms.
calibrate: {init: guided, samples: 64, damping: 0.05}
train:
  method: scales
  also: [norms]
  steps: 24
  validate_every: 24
  validation_rows: 4
  gradient_checkpointing: auto
