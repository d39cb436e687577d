"""Attention whose keys arrive in parts, for use inside another operation.

The forward pass merges the parts' results through their LSE. That is kept as its two terms, a row's maximum and a
base-2 logarithm, so that huge scores lose nothing (see attention's `softmax`). Given the merged statistics, the
ordinary backward pass yields each part's share of the gradients.
"""

import math

import torch
from torch import Tensor

from tilewright.core.checks import sum_type
from tilewright.ops.attention.operation import backward, forward
from tilewright.ops.attention.problem import Backward, Options, Tensors, empty_like, is_plain, scale_of

LOG2_E = math.log2(math.e)


def _scale_log2(t: Tensors, options: Options) -> float:
    """The factor that turns a row's maximum into a base-2 logarithm. The parts know nothing of the sinks."""
    return LOG2_E * (scale_of(t, options) if is_plain(t._replace(sinks=None), options) else 1.0)


class Total:
    """The result over the keys so far, for all of `t.q`. A sink is a key that has been seen already."""

    def __init__(self, t: Tensors, options: Options) -> None:
        self.scale_log2 = _scale_log2(t, options)
        wide = sum_type(options.tile)
        self.out = empty_like(t.q, wide, t.v.shape[3]).zero_()
        self.row_max = t.q.new_zeros(t.q.shape[:3], dtype=wide)
        self.log_sum = self.row_max - math.inf if t.sinks is None else self.row_max + t.sinks.to(wide)[:, None] * LOG2_E

    def add(self, rows: slice, part: Tensors, options: Options) -> None:
        """Attend with `part.q`, which is these rows, to some more keys."""
        out, _, (row_max, new), _ = forward(part, options._replace(saved_dtype=self.out.dtype))
        old = self.log_sum[:, :, rows]
        gap = (row_max - self.row_max[:, :, rows]) * self.scale_log2
        new = new.masked_fill(new == math.inf, -math.inf)
        leads = new + gap > old
        old, new = torch.where(leads, old - gap, old), torch.where(leads, new, new + gap)
        both = torch.logaddexp2(old, new)
        self.out[:, :, rows].lerp_(out, (new - both).exp2().masked_fill_(both == -math.inf, 0)[..., None])
        self.row_max[:, :, rows] = torch.where(leads, row_max, self.row_max[:, :, rows])
        self.log_sum[:, :, rows] = both

    def stats(self) -> Tensor:
        return torch.stack([self.row_max, self.log_sum.masked_fill(self.log_sum == -math.inf, math.inf)])


def gradients(b: Backward, rows: slice, k: Tensor, v: Tensor, options: Options) -> list[Tensor]:
    """The share of dQ, dK and dV that comes from these rows of the queries meeting `k` and `v`."""
    inputs = Tensors(b.inputs.q[:, :, rows], k, v)
    stats = b.stats[..., rows].contiguous()
    options = options._replace(partial=True, needs_grad=options.needs_grad._replace(sinks=False))
    found = backward(Backward(b.grad[:, :, rows], None, b.out[:, :, rows], None, stats, inputs), options)
    return [x for x in (found.q, found.k, found.v) if x is not None]


def sink_gradient(b: Backward, sinks: Tensor, options: Options) -> Tensor:
    (row_max, log_sum), wide = b.stats, b.stats.dtype
    probability = torch.exp2(sinks.to(wide)[:, None] * LOG2_E - row_max * _scale_log2(b.inputs, options) - log_sum)
    return -(probability * (b.grad.to(wide) * b.out).sum(3)).sum((0, 2)).to(sinks.dtype)
