"""Read users' files, and turn them into batches of tokens."""
