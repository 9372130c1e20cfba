"""Score the final model against the original. See bitfold.evaluate.perplexity_stage."""

from bitfold.pipeline import main

if __name__ == "__main__":
    main("perplexity")
