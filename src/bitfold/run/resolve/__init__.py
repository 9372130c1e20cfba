"""Pinning a run's inputs before any work: the model, the data, the tasks and the code."""
