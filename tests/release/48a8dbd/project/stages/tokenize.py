"""Read, format and tokenize the splits. See bitfold.data.stage."""

from bitfold.pipeline import main

if __name__ == "__main__":
    main("tokenize")
