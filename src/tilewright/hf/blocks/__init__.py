"""Finds the block in a transformer layer, for `parts.block` to run.

`watch` runs a layer's code on stubs, and `wiring` reads a block's design from that run. `weights` finds the design's
tensors in the layer, and `checkpointing` lets it recompute for itself.
"""
