"""The order in which tiles are visited, so that those which run at the same time share data in L2."""

import triton
import triton.language as tl


@triton.jit
def in_bands(index: tl.tensor, rows: tl.tensor, columns: tl.tensor, band: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The `index`-th cell of a grid that is walked down `band` rows, then one column to the right."""
    first = index // (band * columns) * band
    within = index - first * columns
    height = tl.minimum(rows - first, band)
    return first + within % height, within // height


@triton.jit
def in_bands_with_last(
    index: tl.tensor, rows: tl.tensor, columns: tl.tensor, band: tl.tensor, last: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The same, but the `last` rows are one band."""
    in_last = index >= (rows - last) * columns
    skipped = tl.where(in_last, rows - last, 0)
    height, band = tl.where(in_last, last, rows - last), tl.where(in_last, last, band)
    row, column = in_bands(index - skipped * columns, height, columns, band)
    return skipped + row, column
