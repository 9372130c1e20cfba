"""Writing each format, loading it back, and comparing."""
