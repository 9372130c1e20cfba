"""Measure perplexity and KL, run lm-eval's tasks, and grade generated answers."""
