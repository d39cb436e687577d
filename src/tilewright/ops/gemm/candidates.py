"""Runs a product under one given tiling, for tuning."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from tilewright.ops.gemm.kernels import choice
from tilewright.ops.gemm.kernels.choice import Tiling
from tilewright.ops.gemm.kernels.entries import Gemm, MainLoop
from tilewright.ops.gemm.kernels.epilogues.elementwise import Elementwise
from tilewright.ops.gemm.kernels.product import Operand, Product
from tilewright.ops.gemm.kernels.schedulers.dense import Dense
from tilewright.ops.gemm.operation import family
from tilewright.runtime import target as targets
from tilewright.runtime.arguments import as_4d
from tilewright.runtime.plan import Plan, sizes_of


def main_loop(backend: str) -> MainLoop:
    found = family.backends[backend]()
    assert isinstance(found, Gemm)
    return found.loop


def legal(loop: MainLoop, dtype: torch.dtype) -> list[Tiling]:
    return [dataclasses.replace(shape, band=band) for shape in loop.built_in(dtype) for band in choice.BANDS]


def _product(a: Tensor, b: Tensor, out: Tensor) -> Product:
    return Product(Operand(as_4d(a)), Operand(as_4d(b)), as_4d(out), Dense(), Elementwise())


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
