"""One file a training method, each with `apply(model, setup)`. config/methods.py lists them."""
