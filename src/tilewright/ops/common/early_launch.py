"""Programmatic dependent launch for the small kernels between Hopper's large ones.

Such a kernel is started while the one before it ends, which saves about a microsecond. It takes a last parameter
`EARLY`, and must begin with `follow_previous_kernel(EARLY)`. Its programs crowd onto the SMs that are
free first, so one with only a few hundred heavy programs is better launched plainly.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tilewright.runtime.plan import Plan


def launch(plan: Plan, kernel: Any, programs: int, *arguments: Any, **options: Any) -> None:
    early = plan.target.arch == 90 and not torch.version.hip
    plan.launch(kernel, programs, *arguments, early, launch_pdl=early, **options)


@triton.jit
def follow_previous_kernel(EARLY: tl.constexpr) -> None:
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
