# Tune with LoRA for an epoch, and then round by the guided solver.
train: {method: lora}
export: {formats: [compressed-tensors, peft]}
