"""Runs a product under one given configuration, for tuning."""

import dataclasses
import importlib
from collections.abc import Callable

import torch
from torch import Tensor

from tilewright.core.plan import Plan
from tilewright.core.target import target_of
from tilewright.ops.gemm import schedule
from tilewright.ops.gemm.problem import Product, as_4d
from tilewright.ops.gemm.schedule import Config


def legal(backend: str, dtype: torch.dtype) -> list[Config]:
    shapes = importlib.import_module(f"tilewright.ops.gemm.{backend}").built_in(dtype)
    return [dataclasses.replace(shape, band=band) for shape in shapes for band in schedule.BANDS]


def table_key(backend: str, a: Tensor, b: Tensor) -> str:
    return schedule.table_key(backend, Product(a, b, a))


def bind(backend: str, config: Config, a: Tensor, b: Tensor, split_k: int = 1) -> Callable[[], Tensor]:
    """A function that computes `a @ b` into new memory."""
    target = target_of(a.device)
    assert target is not None
    plan = Plan(target, (a, b))
    left, right = (as_4d(x) for x in plan.inputs if x is not None)
    out = plan.empty((a.shape[0], b.shape[1]), a.dtype)
    product = Product(left, right, as_4d(out), split_k=split_k)
    importlib.import_module(f"tilewright.ops.gemm.{backend}").multiply(plan, product, config)
    plan.finish(out)
    return lambda: plan.run((a, b))
