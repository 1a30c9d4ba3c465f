"""Multi-head latent attention, dense and sparse, with its caches and its indexer."""
