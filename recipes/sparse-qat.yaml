# Sylva's blocks trained inside the rounding, sized for two cores.
train: {method: sparse_qat}
