"""The mixture-of-experts layer: routing and a combine around the GEMM family's grouped products."""
