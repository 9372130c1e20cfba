"""Generate and grade answers. See bitfold.evaluate.answers_stage."""

from bitfold.pipeline import main

if __name__ == "__main__":
    main("answers")
