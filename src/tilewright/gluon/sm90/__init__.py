"""The Gluon toolkit for Hopper: buffer pipelines, a tile queue, stores and layouts."""
