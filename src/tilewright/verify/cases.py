"""Every family's cases, by name."""

from tilewright.verify import attention, gemm, sparse

CASES = {case.name: case for family in (attention, gemm, sparse) for case in family.CASES}
