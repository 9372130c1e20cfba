"""Score the final model against the original. See bitfold.run.stages.perplexity."""

from bitfold.pipeline import main

if __name__ == "__main__":
    main("perplexity")
