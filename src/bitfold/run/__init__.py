"""Running the stages: the only package that knows where a run keeps its files."""
