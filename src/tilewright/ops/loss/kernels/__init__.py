"""The loss as epilogues of a GEMM main loop, and the small kernels between its products."""
