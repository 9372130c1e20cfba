"""Score the untouched model. See bitfold.evaluate.baseline_stage."""

from bitfold.pipeline import main

if __name__ == "__main__":
    main("baseline")
