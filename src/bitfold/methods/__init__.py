"""One file for each training method, with `apply(model, setup)`. config/methods.py lists them."""
