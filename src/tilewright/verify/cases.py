"""Every family's cases, by name."""

from tilewright.verify import gemm

CASES = {case.name: case for family in (gemm,) for case in family.CASES}
