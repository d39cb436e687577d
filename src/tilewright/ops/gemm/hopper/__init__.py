"""The GEMM family on Hopper."""

from tilewright.ops.gemm.hopper import launch
from tilewright.ops.gemm.kernels.entries import Gemm

backend = Gemm(launch)
