"""Block-sparse products and softmax. The products are the GEMM family's main loop over lists of blocks."""
