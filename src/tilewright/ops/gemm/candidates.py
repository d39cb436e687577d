"""Runs a product by itself, for tuning and for the benchmark."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from tilewright.ops.gemm.backend import Gemm
from tilewright.ops.gemm.formats.fp8 import operand_of
from tilewright.ops.gemm.matrices import Segment, Tiling
from tilewright.ops.gemm.operation import family
from tilewright.ops.gemm.planning import choice
from tilewright.ops.gemm.planning.main_loop import MainLoop
from tilewright.ops.gemm.planning.product import Product
from tilewright.ops.gemm.problem import Scaled
from tilewright.runtime import target as targets
from tilewright.runtime.arguments import as_4d
from tilewright.runtime.plan import Plan, sizes_of


def main_loop(backend: str) -> MainLoop:
    found = family.backends[backend]()
    assert isinstance(found, Gemm)
    return found.loop


def legal(loop: MainLoop, target: targets.Target, dtype: torch.dtype) -> list[Tiling]:
    return [
        dataclasses.replace(shape, raster_group=raster_group)
        for shape in loop.built_in(target, dtype)
        for raster_group in choice.RASTER_GROUPS
    ]


def _product(a: Tensor, b: Tensor, out: Tensor) -> Product:
    return Product([Segment.of(a, b)], as_4d(out))


def table_key(backend: str, a: Tensor, b: Tensor) -> str:
    return choice.table_key(backend, _product(a, b, a))


def bind(loop: MainLoop, tiling: Tiling, a: Tensor, b: Tensor) -> Callable[[], Tensor]:
    """A function that computes `a @ b` into new memory, on the current device."""
    target = targets.target_of(a.device)
    assert target is not None
    plan = Plan(target, (a, b))
    left, right = (x for x in plan.inputs if x is not None)
    out = plan.empty((left.shape[0], right.shape[1]), a.dtype)
    loop.multiply(plan, _product(left, right, out), tiling)
    run = plan.finish(out)(*sizes_of((a, b)))
    assert run is not None
    return lambda: run(a, b)


def bind_fp8(a: Scaled, b: Scaled, scale_rows: int) -> Callable[[], Tensor]:
    """Binds `a @ b.T` in bfloat16, from operands that are quantized already."""
    target = targets.target_of(a.values.device)
    assert target is not None
    plan = Plan(target, (*a, *b))
    left, right = (Scaled._make(plan.inputs[first : first + 2]) for first in (0, 2))
    out = plan.empty((left.values.shape[0], right.values.shape[0]), torch.bfloat16)
    product = Product([Segment(operand_of(left), (operand_of(right, scale_rows).mT,))], as_4d(out))
    main_loop("hopper" if target.arch == 90 else "portable").multiply(plan, product)
    run = plan.finish(out)(*sizes_of((*a, *b)))
    assert run is not None
    return lambda: run(*a, *b)
