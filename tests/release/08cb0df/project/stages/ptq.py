"""Quantize what is still float. See bitfold.run.stages.ptq."""

from bitfold.pipeline import main

if __name__ == "__main__":
    main("ptq")
