# Tune Sylva's sparse adapters for an epoch, and then round by the guided solver.
calibrate: {sparsity: 0.95, block_size: 64}
train: {method: sparse}
