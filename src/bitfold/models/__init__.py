"""Finding, loading and describing transformers models."""
