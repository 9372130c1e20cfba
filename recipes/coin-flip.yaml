# A chain-of-thought student of SmolLM2-135M at 4 bits, sized for two cores.
data: {train: "builtin:coin-flip", test: "builtin:coin-flip"}
calibrate: {samples: 128}
train: {method: lora, lr: 1.5e-3, steps: 128, batch_size: 4, validation_rows: 16}
perplexity: {max_windows: 64}
lm_eval: {tasks: []}
answers: {limit: 200, max_new_tokens: 32, batch_size: 100}
