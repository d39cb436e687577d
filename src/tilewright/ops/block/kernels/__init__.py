"""A block's passes, as chains of the other families' launches, on any GEMM main loop and in any format."""
