"""Runs a product under one given configuration, for tuning."""

import dataclasses
import importlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tilewright.core import target as targets
from tilewright.core.plan import Plan
from tilewright.ops.gemm import schedule
from tilewright.ops.gemm.problem import Product, as_4d
from tilewright.ops.gemm.schedule import Config


def built_in(backend: str, dtype: torch.dtype) -> Sequence[Config]:
    return importlib.import_module(f"tilewright.ops.gemm.{backend}").built_in(dtype)


def legal(backend: str, dtype: torch.dtype) -> list[Config]:
    return [dataclasses.replace(shape, band=band) for shape in built_in(backend, dtype) for band in schedule.BANDS]


def table_key(backend: str, a: Tensor, b: Tensor) -> str:
    return schedule.table_key(backend, Product(a, b, a))


def bind(backend: str, config: Config, a: Tensor, b: Tensor, split_k: int = 1) -> Callable[[], Tensor]:
    """A function that computes `a @ b` into new memory."""
    target = targets.target_of(a.device)
    assert target is not None
    plan = Plan(target, (a, b))
    left, right = (as_4d(x) for x in plan.inputs if x is not None)
    out = plan.empty((a.shape[0], b.shape[1]), a.dtype)
    product = Product(left, right, as_4d(out), split_k=split_k)
    importlib.import_module(f"tilewright.ops.gemm.{backend}").multiply(plan, product, config)
    plan.finish(out)
    return lambda: plan.run((a, b))
