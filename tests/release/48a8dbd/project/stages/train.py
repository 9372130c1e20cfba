"""Train, and keep the best validated state. See bitfold.train.stage."""

from bitfold.pipeline import main

if __name__ == "__main__":
    main("train")
