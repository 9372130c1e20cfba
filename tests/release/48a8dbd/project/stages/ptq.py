"""Quantize what is still float. See bitfold.ptq.stage."""

from bitfold.pipeline import main

if __name__ == "__main__":
    main("ptq")
