"""The calibrate stage: starting grids and positions, and block masks."""
