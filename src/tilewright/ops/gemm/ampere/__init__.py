"""The GEMM family on the A100 and RTX cards."""

from tilewright.ops.gemm.ampere import launch
from tilewright.ops.gemm.kernels.entries import Gemm

backend = Gemm(launch)
