"""Grids, ranges, packing and the GPTQ solver, on plain tensors."""
