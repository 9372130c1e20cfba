"""Changes of a model's weights that leave its function alone, and make it easier to round."""
