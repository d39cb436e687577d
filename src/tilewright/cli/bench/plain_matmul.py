"""A matmul in a few lines of Triton, as a peer where cuBLAS would use other instructions. Its sizes are compiled in."""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from tilewright.ops.common.order import rasterized
from tilewright.runtime.arguments import Constant
from tilewright.runtime.plan import Plan, sizes_of
from tilewright.runtime.target import target_of

TILES = ((128, 128, 4), (128, 256, 8))  # rows, columns and warps. The tiles must divide the result


def bind(a: Tensor, b: Tensor, rows: int, columns: int, warps: int) -> Callable[[], Tensor]:
    m, k = a.shape
    n = b.shape[1]
    target = target_of(a.device)
    assert target is not None
    plan = Plan(target, (a, b))
    out = plan.empty((m, n), a.dtype)
    sizes = map(Constant, (m, n, k, *a.stride(), *b.stride(), rows, columns))
    plan.launch(kernel, m // rows * (n // columns), *plan.inputs, out, *sizes, num_warps=warps, num_stages=3)
    run = plan.finish(out)(*sizes_of((a, b)))
    assert run is not None
    return lambda: run(a, b)


@triton.jit
def kernel(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    A_ROW: tl.constexpr,
    A_K: tl.constexpr,
    B_K: tl.constexpr,
    B_COLUMN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = rasterized(tl.program_id(0), M // ROWS, N // COLUMNS, 8)
    rows, columns = row * ROWS + tl.arange(0, ROWS)[:, None], column * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    left, right = a + rows * A_ROW + tl.arange(0, 64)[None, :] * A_K, b + tl.arange(0, 64)[:, None] * B_K
    right, total = right + columns * B_COLUMN, tl.zeros([ROWS, COLUMNS], tl.float32)
    for _ in range(K // 64):
        total = tl.dot(tl.load(left), tl.load(right), total)
        left, right = left + 64 * A_K, right + 64 * B_K
    tl.store(out + rows * N + columns, total.to(out.dtype.element_ty))
