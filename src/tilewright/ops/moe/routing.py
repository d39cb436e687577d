"""The registered sort of the slots by expert, on the device. It is stable, so an expert's rows are in token order."""

from typing import Protocol

import torch
from torch import Tensor

from tilewright.core import dispatch
from tilewright.core.backends import forced_backend, state
from tilewright.core.checks import check_length
from tilewright.core.operation import Operation
from tilewright.ops.moe import reference
from tilewright.ops.moe.problem import Choices, Count, Routes
from tilewright.runtime.plan import Plan


class Backend(dispatch.Backend[Choices, Count], Protocol):
    def route(self, plan: Plan, t: Choices, count: Count, /) -> Routes: ...


def route(ids: Tensor, experts: int) -> Routes:
    return _route(Choices(ids), Count(experts, forced_backend()))


def _kernels() -> Backend:
    from tilewright.ops.moe.kernels import sort

    return sort


def _check_lengths(t: Choices, count: Count) -> None:
    check_length("tokens x top_k", t.ids.numel())
    check_length("the number of experts", count.experts)


family = dispatch.Family("route", hopper=_kernels, ampere=_kernels, portable=_kernels)
_sort = family.entry(reference.route, lambda backend: backend.route, _check_lengths)


def _run(t: Choices, count: Count) -> tuple[Tensor, Tensor, Tensor]:
    return reference.route(t, count) if state.explaining else _sort(t, count)  # `explain` is about the products


def _fake(t: Choices, count: Count) -> tuple[Tensor, ...]:
    shapes = [count.experts + 1], [t.ids.numel()], t.ids.shape
    return tuple(t.ids.new_empty(shape, dtype=torch.int32) for shape in shapes)


_route = Operation("route", "ids experts | backend", _run, _fake)
