"""Sorts the slots by expert, on the device. The sort is stable, so an expert's rows are in token order."""

from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.core.checks import check_length
from tilewright.core.operation import Operation


class Choices(NamedTuple):
    ids: Tensor


class Count(NamedTuple):
    experts: int


def route(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """`offsets`, `tokens` and `rows`, as `problem.Tensors` describes them."""
    return _route(Choices(ids), Count(experts))


def _sorted(t: Choices, count: Count) -> tuple[Tensor, Tensor, Tensor]:
    ids, experts = t.ids, count.experts
    check_length("tokens x top_k", ids.numel())
    check_length("the number of experts", experts)
    key_type = torch.int16 if experts < 2**15 else torch.int32  # a radix sort's time follows the key's width
    keys = torch.where(ids < 0, experts, ids.clamp(max=experts)).to(key_type).flatten()
    keys, slots = keys.sort(stable=True)
    offsets = torch.searchsorted(keys, torch.arange(experts + 1, dtype=key_type, device=ids.device), out_int32=True)
    counting = torch.arange(ids.numel(), dtype=torch.int32, device=ids.device)
    rows = torch.empty(ids.shape, dtype=torch.int32, device=ids.device)
    rows.view(-1).scatter_(0, slots, counting)
    return offsets, slots.int().div_(max(ids.shape[1], 1), rounding_mode="floor"), rows


def _fake(t: Choices, count: Count) -> tuple[Tensor, ...]:
    shapes = [count.experts + 1], [t.ids.numel()], t.ids.shape
    return tuple(t.ids.new_empty(shape, dtype=torch.int32) for shape in shapes)


_route = Operation("route", "ids experts", _sorted, _fake)
