"""What the methods build on: our Linear, its weight modules, and activation quantizers."""
