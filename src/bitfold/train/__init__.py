"""The train stage: one loop for every method."""
