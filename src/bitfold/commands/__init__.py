"""The bitfold command."""
