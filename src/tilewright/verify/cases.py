"""Every family's cases, by name."""

from tilewright.verify import attention, gemm

CASES = {case.name: case for family in (attention, gemm) for case in family.CASES}
