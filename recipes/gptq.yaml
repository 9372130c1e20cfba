# No training: signed search and GPTQ.
train: {method: none}
ptq: {method: gptq}
