"""The export stage: write each format, load it back and compare."""
