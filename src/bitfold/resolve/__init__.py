"""The resolve stage: check everything, fingerprint the inputs, write one job a stage."""
