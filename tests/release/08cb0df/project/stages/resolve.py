"""Check params.yaml, and write each stage's job. See bitfold.run.stages.resolve."""

from bitfold.pipeline import main

if __name__ == "__main__":
    main("resolve")
