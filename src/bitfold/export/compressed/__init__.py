"""The compressed-tensors format: its config, its tensors, and what vLLM makes of them."""
