"""Linear attention: the gated delta rule, with a decay for each head or for each channel, and Mamba-2."""
