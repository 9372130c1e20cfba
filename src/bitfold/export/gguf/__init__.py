"""The GGUF format, for llama.cpp."""
