"""Tile shapes for the kernels in plain Triton: the largest that the registers and this GPU's shared memory hold."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from tilewright.ops.attention.kernels.scheduler import Config
from tilewright.ops.attention.problem import Options, Tensors, hides_blocks, is_light, reads_by_key
from tilewright.runtime.binary import OutOfSharedMemory
from tilewright.runtime.integers import next_power_of_two
from tilewright.runtime.plan import Plan

# For each kernel and the most bytes in a row of Q, K or V: own rows, walked rows, warps and stages.
SHAPES = {
    "forward": {
        128: (128, 64, 4, 3),
        256: (128, 64, 8, 3),
        512: (128, 32, 8, 2),
        768: (64, 64, 4, 1),
        1024: (32, 32, 8, 1),
    },
    "queries": {128: (128, 64, 8, 3), 256: (64, 64, 4, 2), 768: (64, 32, 4, 2), 1024: (16, 16, 8, 1)},
    "keys": {
        128: (64, 64, 4, 2),
        256: (64, 32, 4, 3),
        384: (64, 32, 4, 2),
        512: (32, 32, 8, 2),
        768: (64, 32, 4, 2),
        1024: (16, 16, 8, 1),
    },
    "bias": {256: (128, 64, 8, 2), 768: (32, 32, 4, 1), 1024: (16, 16, 4, 1)},
}
# Chips before Hopper, and consumer ones, hold both operands of a product in registers, so wide rows get small tiles.
SHAPES_IN_REGISTERS = {
    "forward": {128: (128, 64, 4, 3), 256: (128, 64, 8, 3), 768: (64, 16, 4, 2)},
    "queries": {128: (128, 64, 8, 3), 256: (64, 32, 4, 2), 512: (32, 32, 8, 2)},
    "keys": {128: (64, 64, 4, 2), 256: (64, 32, 4, 3), 512: (32, 32, 8, 2)},
    "bias": {256: (64, 64, 4, 2), 768: (32, 32, 8, 1)},
}
SMALLEST = (16, 16, 8, 1)


@dataclass(frozen=True)
class TritonConfig(Config):
    head_size: int = 0  # D and Dv, padded
    value_size: int = 0
    value_piece: int = 0  # the forward pass multiplies by this many of V's columns at a time
    parts: int = 1  # `products` explains this, and `in_slices`.
    in_slices: bool = False
    precision: str = "ieee"
    half_sums: bool = False
    first_leg: int = 3  # see `portable.loops`
    last_leg: int = 3


def launch_largest(
    plan: Plan, t: Tensors, options: Options, kernel: str, launch: Callable[[TritonConfig, dict[str, int]], None]
) -> None:
    """Launches the kernel with the largest tiles that fit.

    Only the compiler knows how much shared memory it takes, so this steps down until that is content.
    """
    head, value = (max(next_power_of_two(x.shape[3]), 16) for x in (t.q, t.v))
    in_parts = options.tile == torch.float32 and not options.tf32 and 200 * (head + value) <= plan.target.shared_memory
    row_bytes = max(head, value) * (6 if in_parts else 2 if options.tile.itemsize == 2 else 2 * options.tile.itemsize)
    from_shared_memory = plan.target.arch == 90 or (plan.target.arch == 100 and not in_parts) or plan.target.interpreted
    shapes = (SHAPES if from_shared_memory else SHAPES_IN_REGISTERS)[kernel]
    # Without the limit, ptxas may settle for far fewer registers.
    registers = {} if from_shared_memory or torch.version.hip else {"maxnreg": 255}
    own, walked, warps, stages = next((shape for most, shape in shapes.items() if row_bytes <= most), SMALLEST)
    if kernel == "forward" and (row_bytes, options.tile.itemsize) == (256, 2) and is_light(t, options):
        walked, warps = (128, warps) if from_shared_memory else (32, 4)
    if kernel == "forward" and reads_by_key(options):
        walked = min(walked, 32)
    if options.block and kernel != "bias":  # visiting only kept blocks beats merging their rows into masked tiles
        own, walked = min(own, options.block), min(walked, options.block)
        warps = min(warps, own // 16 * max(row_bytes // 256, 1))
    legs: dict[str, Any] = {}
    if (plan.target.interpreted or not from_shared_memory) and not (in_parts or hides_blocks(t, options)):
        legs = {"first_leg": int((options.right if kernel == "keys" else options.left) is None), "last_leg": 2}
    while True:
        config = TritonConfig(
            *((walked, own) if kernel == "keys" else (own, walked)),
            by_keys=kernel == "keys",
            head_size=head,
            value_size=value,
            value_piece=min(value, own) if (own, warps, row_bytes <= 256) == (32, 2, True) else value,
            parts=3 if in_parts else 1,
            in_slices=options.tile == torch.float32 and not options.tf32,
            precision="tf32" if options.tf32 else "ieee",
            half_sums=options.accumulator == torch.float16,
            **legs,
        )
        try:
            with plan.building_at_once():
                return launch(config, {"num_warps": warps, "num_stages": stages} | registers)
        except OutOfSharedMemory as error:
            if stages > 2 or (stages > 1 and walked <= 32):
                stages -= 1
            elif max(own, walked) > 16:
                own, walked = (own // 2, walked) if own > walked else (own, walked // 2)
            else:
                sizes = f"head sizes {t.q.shape[3]} and {t.v.shape[3]} in {options.tile}"
                raise ValueError(f"attention with {sizes} does not fit {plan.target.name}: {error}") from None
