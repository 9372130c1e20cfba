"""Perplexity and KL, the harness's tasks, and generated answers."""
