"""Every family's cases, by name."""

from tilewright.verify import attention, fp8, functions, gemm, layer, loss, paged, sparse

CASES = {
    case.name: case for family in (attention, functions, paged, gemm, layer, fp8, loss, sparse) for case in family.CASES
}
