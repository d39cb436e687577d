"""The gated MLP, and its gate alone."""
