"""The launches that surround a main loop, whichever backend's it is."""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from tilewright.core.arguments import Constant
from tilewright.core.checks import sum_type
from tilewright.core.integers import cdiv
from tilewright.core.plan import Plan
from tilewright.ops.gemm import epilogue, tiles
from tilewright.ops.gemm.epilogue import Describe, Outputs, Place
from tilewright.ops.gemm.problem import Product
from tilewright.ops.gemm.tiles import Form, Space


def around(
    plan: Plan,
    product: Product,
    space: Space,
    form: Form,
    describe: Describe | None,
    main_loop: Callable[[Outputs], None],
) -> Tensor | None:
    """Give `main_loop` its outputs, and add up the parts if K is split. Returns `Outputs.row_dots`."""
    dtype = sum_type(product.a.dtype)
    if space.split is None:
        row_dots = None if product.row_weights is None else plan.empty([cdiv(product.n, form.width), product.m], dtype)
        main_loop(epilogue.outputs_of(product, row_dots, describe))
        return row_dots
    parts = plan.empty([1, space.items, form.rows, form.columns], dtype)
    main_loop(Outputs((epilogue.sink(parts, describe),), None, None, None, None, None))
    rows = form.rows if plan.target.interpreted else 1024 // form.columns
    programs = space.tiles * form.rows // rows
    plan.launch(add_parts_kernel, programs, parts, epilogue.outputs_of(product), space, form, Constant(rows))
    return None


@triton.jit
def add_parts_kernel(parts: tl.tensor, outputs: Outputs, space: Space, F: tl.constexpr, ROWS: tl.constexpr) -> None:
    """Adds a few rows of one tile's parts in the order of K, and runs the epilogue on them."""
    index = tl.program_id(0) // (F.rows // ROWS)
    row = tl.program_id(0) % (F.rows // ROWS) * ROWS
    rows, columns = row + tl.arange(0, ROWS)[:, None], tl.arange(0, F.width)[None, :]
    count = tiles.parts_of(space, index)
    chunks = ()
    for half in tl.static_range(F.halves):
        total = tl.zeros([ROWS, F.width], parts.dtype.element_ty)
        for first in range(0, count, 4):
            for i in tl.static_range(4):  # four loads in flight
                start = parts + tiles.item_of_part(space, index, first + i).to(tl.int64) * (F.rows * F.columns)
                total += tl.load(start + rows * F.columns + half * F.width + columns, first + i < count, other=0.0)
        chunks += (total,)
    zero = 0
    within = Place(tiles.dense_tile(space, index, F), row, zero, rows, columns, space.n)
    epilogue.finish(chunks, epilogue.absolute(within), outputs, epilogue.store_directly, None, F)
