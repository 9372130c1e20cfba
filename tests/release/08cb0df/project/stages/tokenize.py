"""Read, format and tokenize the splits. See bitfold.run.stages.tokenize."""

from bitfold.pipeline import main

if __name__ == "__main__":
    main("tokenize")
