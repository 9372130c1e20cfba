# LoRA on a generated reasoning task, then the guided solver, sized for two cores.
data: {train: "builtin:last-letters", test: "builtin:last-letters"}
train: {method: lora, steps: 48, batch_size: 8}
lm_eval: {tasks: []}
answers: {limit: 64, max_new_tokens: 40}
export: {formats: [compressed-tensors, peft]}
