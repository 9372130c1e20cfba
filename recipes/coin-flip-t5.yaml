# A chain-of-thought student of flan-t5-small at 4 bits, sized for two cores.
model: {name: google/flan-t5-small}
data: {train: "builtin:coin-flip", test: "builtin:coin-flip"}
calibrate: {samples: 128}
train: {method: lora, lr: 3.0e-3, steps: 200, batch_size: 8, validation_rows: 16}
perplexity: {max_windows: 64}
lm_eval: {tasks: []}
answers: {limit: 200, max_new_tokens: 40, batch_size: 100}
