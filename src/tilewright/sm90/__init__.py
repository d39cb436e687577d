"""The Gluon toolkit for Hopper: buffer rings, a tile queue, stores and layouts."""
