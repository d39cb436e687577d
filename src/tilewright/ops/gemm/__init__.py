"""Matrix products: one main loop per backend, and the tile sources, producers and epilogues that plug into it."""
