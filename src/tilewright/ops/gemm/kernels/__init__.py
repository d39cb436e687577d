"""What the GEMM backends share."""
