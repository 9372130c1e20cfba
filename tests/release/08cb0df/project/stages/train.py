"""Train, and keep the best validated state. See bitfold.run.stages.train."""

from bitfold.pipeline import main

if __name__ == "__main__":
    main("train")
