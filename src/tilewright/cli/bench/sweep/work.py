"""What a row of the sweep is made of: sizes drawn from a seed, tensors of those sizes, and the calls that are timed."""

import math
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

WIDTHS = (576, 768, 896, 1024, 1152, 1536, 2048, 2304, 2560, 2880, 3072, 3584, 4096, 4864, 5120, 8960, 11008, 14336)
HIDDEN = WIDTHS[:13]

Call = Callable[[], Any]  # It returns a tensor, or a tuple of them.
Module = TypeVar("Module", bound=torch.nn.Module)


class Draw(random.Random):
    """Sizes over what real models use. A small draw has as few tokens as a short batch, whose time is the host's."""

    is_small = False

    def between(self, low: int, high: int) -> int:
        """Evenly in the logarithm. Half are multiples of 128."""
        size = round(math.exp(self.uniform(math.log(low), math.log(high))))
        return max(size // 128 * 128, low) if self.random() < 0.5 else size

    def tokens(self, low: int = 2048, high: int = 32768) -> int:
        return self.between(128, 1024) if self.is_small else self.between(low, high)

    def size(self, choices: tuple[int, ...] = WIDTHS) -> int:
        return self.choice(choices)


@dataclass
class Make:
    """Makes a row's tensors, and remembers those that its backward pass finds the gradients of."""

    dtype: torch.dtype = torch.bfloat16
    device: str = "cuda"
    leaves: list[Tensor] = field(default_factory=list)

    def constant(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def leaf(self, x: Tensor) -> Tensor:
        self.leaves.append(x.detach().requires_grad_())
        return self.leaves[-1]

    def input(self, *shape: int) -> Tensor:
        return self.leaf(self.constant(*shape))

    def weight(self, *shape: int) -> Tensor:
        return self.leaf(self.constant(*shape) / shape[-1] ** 0.5)

    def heads(self, batch: int, length: int, heads: int, size: int) -> Tensor:
        """`[B, H, S, D]`, with the tokens before the heads in memory, as a projection leaves them."""
        return self.leaf(self.constant(batch, length, heads, size).transpose(1, 2))

    def integers(self, below: int, *shape: int) -> Tensor:
        return torch.randint(below, shape, device=self.device)

    def module(self, module: Module) -> Module:
        self.leaves += module.to(self.device, self.dtype).parameters()
        return module


class Work(NamedTuple):
    ours: Call
    plain: Mapping[str, Call]  # The ways to write it in PyTorch, which can be compiled.
    libraries: Mapping[str, Call] = {}
    flop: float = 0  # Of the forward pass, where a rate means anything.
    backward_factor: float = 2  # The backward pass counts this many times as much.
    checked: Call | None = None  # What is compared with the reference, if all of it would take too long.


Drawn = tuple[str, Callable[[Make], Work]]  # A name for the sizes, and what makes the work of those sizes.
Kind = Callable[[Draw], Drawn]
