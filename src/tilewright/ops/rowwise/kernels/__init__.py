"""The row kernels, in plain Triton. They run at the memory's speed, so every kernel backend uses them."""
