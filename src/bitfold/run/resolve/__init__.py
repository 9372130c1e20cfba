"""What comes before any work: checking, pinning the inputs, and planning the jobs."""
