"""Every family's cases, by name."""

from tilewright.verify import attention, block, fp8, functions, gemm, layer, lora, loss, paged, recurrent, sparse

FAMILIES = (attention, functions, paged, recurrent, gemm, layer, lora, block, fp8, loss, sparse)
CASES = {case.name: case for family in FAMILIES for case in family.CASES}
