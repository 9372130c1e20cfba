"""Rounding a model's layers and choosing its masks, from calibration data."""
