"""Transformer layers that run as one block each.

`watch` runs a layer's code on stubs, and `wiring` reads a block's design from that run. `weights` finds the design's
tensors in the layer, and `layer` is the part that runs them.
"""
