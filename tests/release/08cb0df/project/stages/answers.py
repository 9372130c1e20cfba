"""Generate and grade answers. See bitfold.run.stages.answers."""

from bitfold.pipeline import main

if __name__ == "__main__":
    main("answers")
