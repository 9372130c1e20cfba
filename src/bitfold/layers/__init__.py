"""Our Linear, the weight modules that go inside it, and activation quantizers."""
