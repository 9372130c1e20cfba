"""Fold what trained into the weights. See bitfold.run.stages.fuse."""

from bitfold.pipeline import main

if __name__ == "__main__":
    main("fuse")
