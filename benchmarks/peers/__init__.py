"""Programs that run in the peers' environment, and import nothing of bitfold."""
