"""`SparseLinear`."""

import math
from typing import Any

import torch
from torch import Tensor

from tilewright.core.layout import BlockLayout, check_layout
from tilewright.nn.linear import Device
from tilewright.ops.gemm.checks import as_rows, operand_type, with_axes
from tilewright.ops.sparse.api import dds


class SparseLinear(torch.nn.Module):
    """A linear layer whose `[out, in]` weight has only the layout's blocks, in `values [nnz, block, block]`.

    The state dict holds the layout too, and loading one takes its layout along with its values.
    """

    def __init__(
        self, layout: BlockLayout, bias: bool = True, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        check_layout(layout)
        if math.prod(layout.keep.shape[:-2]) != 1:
            raise ValueError(f"a weight's layout must have one head, got shape {list(layout.keep.shape)}")
        self.layout = layout
        self.out_features, self.in_features = (size * layout.block for size in layout.keep.shape[-2:])
        self.values = torch.nn.Parameter(
            torch.empty(layout.nnz, layout.block, layout.block, device=device, dtype=dtype)
        )
        self.bias = torch.nn.Parameter(torch.empty(self.out_features, device=device, dtype=dtype)) if bias else None
        self.reset_parameters()

    @classmethod
    def from_dense(cls, linear: torch.nn.Linear, block: int, density: float) -> "SparseLinear":
        """Keeps this share of the weight's blocks: those of the largest norm."""
        block = BlockLayout(torch.empty(0, 0), block).block
        if not isinstance(linear, torch.nn.Linear) or linear.out_features % block or linear.in_features % block:
            raise ValueError(f"linear must be a torch.nn.Linear whose sizes {block} divides, got {linear}")
        if not 0 <= density <= 1:
            raise ValueError(f"density must be from 0 to 1, got {density}")
        weight = linear.weight.detach()
        norms = weight.float().unflatten(1, (-1, block)).unflatten(0, (-1, block)).square().sum((1, 3))
        largest = norms.flatten().topk(round(density * norms.numel())).indices
        keep = torch.zeros_like(norms, dtype=torch.bool).flatten().index_fill(0, largest, True).view_as(norms)
        layer = cls(BlockLayout(keep, block), linear.bias is not None, weight.device, weight.dtype)
        with torch.no_grad():
            layer.values.copy_(layer.layout.pack(weight[None, None])[0])
            if layer.bias is not None:
                layer.bias.copy_(linear.bias)
        return layer

    def reset_parameters(self) -> None:
        """Initialises the weights as `torch.nn.Linear` does, for the number of inputs that an output really has."""
        bound = max(self.in_features * self.layout.density, 1) ** -0.5
        for parameter in self.parameters(recurse=False):
            torch.nn.init.uniform_(parameter, -bound, bound)

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim == 0 or input.shape[-1] != self.in_features:
            raise ValueError(f"input must have shape [..., {self.in_features}], got {list(input.shape)}")
        values = self.values.to(operand_type("input", input, "values", self.values, master_weight=True))
        out = dds(as_rows(input)[None, None], values[None], self.layout, transpose=True).flatten(0, 2)
        return with_axes(out if self.bias is None else out + self.bias.to(out.dtype), input.shape[:-1])

    def get_extra_state(self) -> Tensor:
        return self.layout.keep.clone()

    def set_extra_state(self, state: Tensor) -> None:
        self.layout = BlockLayout(state, self.layout.block)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Refuses a layout that does not fit before the values are overwritten."""
        keep = state_dict.get(f"{prefix}_extra_state", self.layout.keep)
        if keep.shape[-2:] != self.layout.keep.shape[-2:] or keep.count_nonzero() != self.layout.nnz:
            raise ValueError(
                f"the saved layout, {list(keep.shape)} with {keep.count_nonzero()} blocks, does not fit {self.layout!r}"
            )
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        return f"{torch.nn.Linear.extra_repr(self)}, layout={self.layout!r}"  # type: ignore[arg-type]
