# For 4 bits and more, where calibration buys more than steps do: `best` on four times the rows.
calibrate: {init: guided, samples: 256}
train:
  method: scales
  also: [norms]
  steps: 16
  validate_every: 16
  validation_rows: 4
