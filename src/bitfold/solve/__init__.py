"""Quantizing a model's layers from calibration data, for both calibrate and ptq."""
