# Tune with QLoRA for an epoch, and then round by the guided solver.
train: {method: qlora}
export: {formats: [compressed-tensors, peft]}
