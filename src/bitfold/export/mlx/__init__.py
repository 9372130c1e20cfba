"""The format `mlx`, which mlx-lm runs on a Mac."""
