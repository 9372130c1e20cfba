# ParetoQ's 2-bit grid, start and gradients, sized for two cores.
quant: {bits: 2, group_size: null, range: paretoq}
calibrate: {init: rtn}
train:
  method: qat
  loss: ce
  scales: linear
  lr: 1.0e-3
  scale_lr: 1.0e-3
  schedule: cosine
  betas: [0.9, 0.999]
  steps: 32
