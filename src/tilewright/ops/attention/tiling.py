"""Tile shapes for the kernels in plain Triton: the largest that the registers and this GPU's shared memory hold."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from tilewright.core.integers import next_power_of_two
from tilewright.core.launch import OutOfSharedMemory
from tilewright.core.plan import Plan
from tilewright.ops.attention.job import Form
from tilewright.ops.attention.problem import Options, Tensors

# (own rows, walked rows, warps, stages), by the most bytes in a row of Q, K or V
FORWARD = {128: (128, 64, 4, 3), 256: (128, 64, 8, 3), 512: (64, 32, 4, 2), 1024: (32, 32, 8, 1)}
BACKWARD = {128: (64, 64, 4, 2), 256: (64, 32, 4, 3), 512: (32, 32, 8, 2), 1024: (16, 16, 8, 1)}
SMALLEST = (16, 16, 8, 1)


@dataclass(frozen=True)
class TritonForm(Form):
    head_size: int = 0  # D and Dv, padded
    value_size: int = 0
    precision: str = "ieee"
    half_sums: bool = False


Launcher = Callable[[TritonForm, dict[str, int]], None]


def launch_largest(
    plan: Plan,
    t: Tensors,
    options: Options,
    table: dict[int, tuple[int, int, int, int]],
    by_keys: bool,
    launch: Launcher,
) -> None:
    """Only the compiler knows how much shared memory a kernel takes, so step down until it is content."""
    head, value = (max(next_power_of_two(x.shape[3]), 16) for x in (t.q, t.v))
    row_bytes = max(head, value) * options.tile.itemsize * (2 if options.tile.itemsize > 2 else 1)
    own, walked, warps, stages = next((shape for most, shape in table.items() if row_bytes <= most), SMALLEST)
    precision = "ieee" if options.tile != torch.float32 else "tf32" if options.tf32 else "tf32x3"
    while True:
        queries, keys = (walked, own) if by_keys else (own, walked)
        half_sums = options.accumulator == torch.float16
        form = TritonForm(
            queries, keys, by_keys, head_size=head, value_size=value, precision=precision, half_sums=half_sums
        )
        try:
            return launch(form, {"num_warps": warps, "num_stages": stages})
        except OutOfSharedMemory as error:
            if stages > 2 or (stages > 1 and walked <= 32):
                stages -= 1
            elif max(own, walked) > 16:
                own, walked = (own // 2, walked) if own > walked else (own, walked // 2)
            elif precision == "tf32x3":  # which keeps two copies of its operands
                precision = "ieee"
            else:
                sizes = f"head sizes {t.q.shape[3]} and {t.v.shape[3]} in {options.tile}"
                raise ValueError(f"attention with {sizes} does not fit {plan.target.name}: {error}") from None


@triton.jit
def product(left: tl.tensor, right: tl.tensor, total: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """`total + left @ right`, with `left` rounded to the tiles' type. `total` may be None.

    With float16 sums, the matrix units sum one block in float16. The sum over blocks stays float32, or it would overflow.
    """
    left = left.to(right.dtype)
    if F.half_sums:
        result = tl.dot(left, right, out_dtype=tl.float16).to(tl.float32)
        return result if total is None else total + result
    else:
        return tl.dot(
            left, right, total, F.precision, out_dtype=tl.float64 if right.dtype == tl.float64 else tl.float32
        )
