"""Run lm-evaluation-harness on the final model. See bitfold.evaluate.lm_eval_stage."""

from bitfold.pipeline import main

if __name__ == "__main__":
    main("lm_eval")
