"""Every family's cases, by name."""

from tilewright.verify import attention, gemm, layer, loss, sparse

CASES = {case.name: case for family in (attention, gemm, layer, loss, sparse) for case in family.CASES}
