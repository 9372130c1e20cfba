"""From parameters and a model's layout to one settled plan, before any work. No torch import."""
