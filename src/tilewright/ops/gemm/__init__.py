"""Matrix products: one main loop per backend, and the tile sources, loaders and epilogues that plug into it."""
