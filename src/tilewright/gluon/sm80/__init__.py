"""The Gluon toolkit for the A100 and RTX cards: `cp.async` into swizzled tiles, `ldmatrix` and `mma.sync`."""
