"""Loading and inspecting transformers models, and the checkpoint format."""
