"""The baseline, perplexity, lm_eval and answers stages."""
