"""Fits calls to the row kernel: how many rows a program takes, in which order, and which calls share a launch."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.core.checks import sum_type
from tilewright.ops.common.dropout import dropout_of
from tilewright.ops.common.together import Launcher
from tilewright.ops.rowwise.kernels import passes
from tilewright.ops.rowwise.kernels.passes import Columns, Problem, Sum
from tilewright.ops.rowwise.kernels.rows import Config
from tilewright.ops.rowwise.problem import WIDEST, Backward, Found, Options, Tensors, is_transposed, sum_dtype
from tilewright.runtime.arguments import Strided, as_4d, scalar, strided
from tilewright.runtime.integers import cdiv, next_power_of_two
from tilewright.runtime.lengths import smaller
from tilewright.runtime.plan import Plan

BLOCK = 2048  # A program holds this many elements at once, unless a row has more.
PER_THREAD = 16
# The backward pass runs this many threads on each SM. Those of a norm with a bias or a gate need more registers.
THREADS_PER_SM, THREADS_WITH_MORE = 512, 384
STAGES = 3


class Join(NamedTuple):
    """How a row joins its residual. It is dropped out, multiplied by the factor, and then added."""

    factor: float = 1.0
    dropout: float = 0.0
    seed: Tensor | None = None
    stream: int = 0  # Masks that share a seed differ in this.
    last: bool = False  # Whether that follows the norm.


class Rows(Launcher):
    """Adds passes over rows to a plan. The gradients of weights and biases are complete only after `add_up`."""

    def __init__(self, plan: Plan, adds: bool = False) -> None:
        """With `adds`, the weights' gradients are added to what their tensors hold."""
        super().__init__(plan, passes.rows_kernel)
        self.adds, self._sums = adds, list[Sum]()

    def forward(
        self, t: Tensors, options: Options, out: Tensor, total: Tensor | None = None, join: Join | None = None
    ) -> Tensor:
        """`total` gets the norm's input. `out` may be `x` itself."""
        if out.numel():
            join = join or Join()
            problem, warps = self._problem(passes.forward, t, options, out, join.last)
            dropout = dropout_of(join.dropout, join.seed, join.stream)
            factor = join.factor / (1 - join.dropout)
            scale = None if factor == 1 else scalar(factor, _sum_type(t))
            self._add(problem._replace(total=_ordered(total, t), dropout=dropout, factor=scale), problem.blocks, warps)
        return out

    def factors(self, t: Tensors, options: Options, out: Tensor | None, total: Tensor | None) -> Tensor:
        """What an RMS norm multiplies each row by. `out` and `total` are those of `forward`, and may be left out."""
        inverses = self.plan.empty([math.prod(t.x.shape[:-1])], torch.float32)
        if t.x.numel():
            problem, warps = self._problem(passes.forward, t, options, out)
            self._add(problem._replace(total=_ordered(total, t), inverses=inverses), problem.blocks, warps)
        return inverses

    def backward(
        self,
        b: Backward,
        options: Options,
        out: Tensor | None,
        weight_grad: Tensor | None,
        bias_grad: Tensor | None,
        copy: Tensor | None = None,
        gate_grad: Tensor | None = None,
    ) -> None:
        """`copy` gets what `out` does, in a type of its own."""
        t = b.inputs
        if not t.x.numel():
            for grad in () if self.adds else filter(None, (weight_grad, bias_grad)):
                self.plan.call(Tensor.zero_, grad)
            return
        problem, warps = self._problem(passes.backward, t, options, out)
        threads = THREADS_PER_SM if t.bias is None and t.gate is None else THREADS_WITH_MORE
        programs = smaller(problem.blocks, self.plan.target.sms * max(threads // (32 * warps), 1))

        def shares_of(grad: Tensor | None) -> Strided | None:
            if grad is None:
                return None
            shares = self.plan.empty([1, 1, programs, t.x.shape[-1]], _sum_type(t))
            self._sums.append(Sum(shares, programs, grad, int(self.adds)))
            return strided(shares)

        shares = {"weight_shares": shares_of(weight_grad), "bias_shares": shares_of(bias_grad)}
        problem = problem._replace(grad=_ordered(b.grad, t), total=_ordered(copy, t), gate_grad=_ordered(gate_grad, t))
        self._add(problem._replace(**shares), programs, warps)  # type: ignore[arg-type]

    def add_up(self) -> None:
        block = 1024 if self.plan.target.interpreted else 16
        with self.together():
            for total in self._sums:
                config = Config(rows=256, width=int(total.out.shape[0]), rest_block=block)
                self._add(Columns(passes.add_shares, config, total), cdiv(config.width, block), 4)

    def _problem(
        self, run: Any, t: Tensors, options: Options, out: Tensor | None, joins_last: bool = False
    ) -> tuple[Problem, int]:
        """Describes one pass to the kernel, and also gives the number of a program's warps."""
        width, pairs = int(t.x.shape[-1]), int(options.pairs)
        pairs_block, rest_block = (n and next_power_of_two(n) for n in (pairs, width - 2 * pairs))
        held = next_power_of_two(2 * pairs_block + rest_block)
        rows = max(BLOCK // held, 1)
        shape = (swapped(t.x) if is_transposed(t.x) else as_4d(t.x)).shape[:3]
        # The backward pass's pipelined loads go past L1, so for each head they would fetch wide tables from L2 again.
        shares_tables = (
            run is passes.backward and pairs and t.cos is not None and t.cos.dtype.itemsize > t.x.dtype.itemsize
        )
        shares_tables = shares_tables and all(_ordered(x, t).strides[2] == 0 for x in (t.cos, t.sin))
        config = Config(
            rows,
            width,
            rest_block,
            pairs,
            pairs_block,
            options.interleaved,
            table_for_each=t.cos is not None and t.cos.shape[3] != pairs,
            rows_of_a_token=math.gcd(int(shape[2]), rows) if shares_tables else 1,
            normalise=options.normalise,
            centred=options.centred,
            joins_last=joins_last,
            in_place=out is t.x,
            gate_activation=options.gate_activation,
            stages=STAGES if STAGES * rows * held * 4 * sum_dtype(t).itemsize <= self.plan.target.shared_memory else 1,
        )
        weight, bias = (None if x is None else strided(as_4d(x)) for x in (t.weight, t.bias))
        problem = Problem(
            run,
            config,
            shape,
            cdiv(math.prod(shape), rows),
            _ordered(t.x, t),
            weight,
            bias,
            _ordered(t.residual, t),
            (_ordered(t.cos, t), _ordered(t.sin, t)) if pairs else None,
            scalar(options.eps, _sum_type(t)),
            scalar(options.offset, _sum_type(t)),
            _ordered(out, t),
            gate=_ordered(t.gate, t),
        )
        return problem, min(rows * held // (32 * PER_THREAD), 32)

    def _add(self, problem: Problem | Columns, programs: int, warps: int) -> None:
        # The compiler would fuse other multiplications when a weight needs a gradient, and change the bits of x's.
        self.add(problem, programs, num_warps=warps, enable_fp_fusion=problem.run is not passes.backward)


def why_not(t: Tensors, options: Options) -> str | None:
    return f"its rows have at most {WIDEST} elements, not {t.x.shape[-1]}" if t.x.shape[-1] > WIDEST else None


def forward(plan: Plan, t: Tensors, options: Options) -> tuple[Tensor, Tensor | None]:
    out = _like(plan, t.x, options.out_dtype)
    total = None if t.residual is None else _like(plan, t.x, sum_dtype(t))
    return Rows(plan).forward(t, options, out, total), total


def backward(plan: Plan, b: Backward, options: Options) -> Found:
    t, rows = b.inputs, Rows(plan)
    weight_grad, bias_grad = (
        plan.empty(x.shape, x.dtype) if needed and x is not None else None
        for x, needed in ((t.weight, options.weight_grad), (t.bias, options.bias_grad))
    )
    gate_grad = None if t.gate is None else _like(plan, t.x, t.gate.dtype)
    rows.backward(b, options, out := _like(plan, t.x, t.x.dtype), weight_grad, bias_grad, gate_grad=gate_grad)
    rows.add_up()
    return out, weight_grad, bias_grad, gate_grad


def _sum_type(t: Tensors) -> torch.dtype:
    return sum_type(max((x.dtype for x in t if x is not None), key=lambda dtype: dtype.itemsize))


def swapped(x: Tensor) -> Tensor:
    """Views `[B, H, S, D]` as `[B, S, H, D]`, or the other way round."""
    return x.as_strided([x.shape[i] for i in (0, 2, 1, 3)], [x.stride(i) for i in (0, 2, 1, 3)])


def _like(plan: Plan, x: Tensor, dtype: torch.dtype) -> Tensor:
    return swapped(plan.empty(swapped(x).shape, dtype)) if is_transposed(x) else plan.empty(x.shape, dtype)


def _ordered(tensor: Tensor | None, t: Tensors) -> Any:
    """The tensor as a kernel's argument, with its axes in the order in which `x` lies in memory."""
    return None if tensor is None else strided(swapped(tensor) if is_transposed(t.x) else as_4d(tensor))
