# LR-QAT with the paper's own start and loss, sized for two cores.
quant: {range: lp, range_p: 4}
calibrate: {init: rtn}
train: {method: lr_qat, loss: ce, lr: 1.0e-2, steps: 32}
