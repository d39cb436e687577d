"""Low-rank adapters in plain PyTorch, for the references of the layers that can have them."""

from typing import Any

import torch
from torch import Tensor

from tilewright.core import extras
from tilewright.core.seeds import WORD, scramble
from tilewright.ops.gemm import lora
from tilewright.ops.gemm.reference_formats import operand


class Adapters:
    """The adapters among a call's extras. An `x` is a matrix: the rows from `first` on, of one `expert`."""

    def __init__(self, t: Any, options: Any) -> None:
        self.given = extras.named(t, options)
        self.dtype = t.x.dtype
        self.needs = options.needs_grad.extras
        self.found = {
            name: x.new_zeros(x.shape) for name, x in zip(self.given, t.extras or (), strict=False) if self.needs
        }

    def term(self, weight: str, x: Tensor, expert: Any = ..., first: int = 0) -> Tensor | int:
        """What the adapter adds to this weight's product."""
        if (adapter := self._rounded(weight, expert)) is None:
            return 0
        dropped = operand(x, self.dtype) * self._mask(weight, x, first)
        return self._low(adapter, dropped @ adapter.a.T) @ adapter.b.T

    def backward(self, weight: str, grad: Tensor, x: Tensor, expert: Any = ..., first: int = 0) -> Tensor | int:
        """What it adds to the gradient of `x`. Its own gradients are noted."""
        if (adapter := self._rounded(weight, expert)) is None:
            return 0
        mask = self._mask(weight, x, first)
        grad = grad.to(adapter.b.dtype)
        dropped = operand(x, self.dtype) * mask
        low_grad = self._low(adapter, grad @ adapter.b)
        self.found[f"{weight}.lora_a"][expert] = low_grad.T @ dropped
        self.found[f"{weight}.lora_b"][expert] = grad.T @ self._low(adapter, dropped @ adapter.a.T)
        return low_grad @ adapter.a * mask

    def gradients(self) -> tuple[Tensor | None, ...]:
        return tuple(x if needed else None for x, needed in zip(self.found.values(), self.needs, strict=True))

    def _rounded(self, weight: str, expert: Any) -> lora.LoRA | None:
        adapter = lora.among(self.given, weight)
        return adapter and adapter._replace(
            a=operand(adapter.a[expert], self.dtype), b=operand(adapter.b[expert], self.dtype)
        )

    def _low(self, adapter: lora.LoRA, product: Tensor) -> Tensor:
        return operand(product * (adapter.scale / (1 - adapter.dropout)), self.dtype)

    def _mask(self, weight: str, x: Tensor, first: int) -> Tensor | int:
        if not (rate := self.given[f"{weight}.lora_dropout"]):
            return 1
        seed = self.given[lora.SEED]
        stream = lora.stream_of(self.given, weight)
        low, high = seed & WORD, seed >> 32 & WORD
        one, other = scramble(stream, high, low + 2), scramble(stream, low + 3, high)
        rows, columns = (torch.arange(size, device=x.device) for size in x.shape)
        words = (scramble(first + rows[:, None], one, other) | 1) * (scramble(columns, other, one + 1) | 1) & WORD
        return words >= 2 * int(rate * 2**31)
