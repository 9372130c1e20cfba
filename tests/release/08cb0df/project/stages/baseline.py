"""Score the untouched model. See bitfold.run.stages.baseline."""

from bitfold.pipeline import main

if __name__ == "__main__":
    main("baseline")
