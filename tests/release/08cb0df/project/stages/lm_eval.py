"""Run lm-evaluation-harness on the final model. See bitfold.run.stages.lm_eval."""

from bitfold.pipeline import main

if __name__ == "__main__":
    main("lm_eval")
