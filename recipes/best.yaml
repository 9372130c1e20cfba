# The least KL for the time: the guided solver, and at few bits a distillation of scales and norms.
calibrate: {init: guided, samples: auto, damping: 0.05}
train:
  method: scales
  also: [norms]
  steps: null                  # by the bits
  validate_every: 48
  validation_rows: 4
