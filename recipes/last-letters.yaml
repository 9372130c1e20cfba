# A demonstration for two cores: a generated reasoning task. Add lora, qlora or sylva after it.
data: {train: "builtin:last-letters", test: "builtin:last-letters"}
train: {method: lora, steps: 48, batch_size: 8}
lm_eval: {tasks: []}
answers: {limit: 64, max_new_tokens: 40}
