# As `best`, with twice the calibration and more distillation.
calibrate: {init: guided, samples: 128}
train:
  method: scales
  also: [norms]
  steps: 48
  validate_every: 24
  validation_rows: 4
