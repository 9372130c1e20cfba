"""Choose starting scales, codes and masks. See bitfold.run.stages.calibrate."""

from bitfold.pipeline import main

if __name__ == "__main__":
    main("calibrate")
