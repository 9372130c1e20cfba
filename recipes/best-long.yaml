# As `best`, with three times the calibration and more distillation.
calibrate: {init: guided, samples: 192}
train:
  method: scales
  also: [norms]
  steps: 32
  validate_every: 32
  validation_rows: 4
