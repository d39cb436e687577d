"""`matmul` and `softmax` of the removed `triton.ops.blocksparse`, as in Triton 1.x and in 2.0 to 3.1."""

from typing import Any

import torch
from torch import Tensor

from tilewright import sparse
from tilewright.core.checks import sum_type
from tilewright.core.layout import BlockLayout


def _takes_device(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Triton 2.0 put a device where 1.x had a flag."""
    return "device" in kwargs or (bool(args) and isinstance(args[0], (str, torch.device)))


def _transposed(x: Tensor, transpose: bool) -> Tensor:
    return x.mT if transpose else x


class matmul:
    """`matmul(layout, block, mode, device, trans_a=False, trans_b=False, trans_c=False)`, or 1.x's without `device`.

    `mode` is "sdd", "dsd" or "dds". The layout describes the sparse matrix as it is stored.
    """

    def __init__(self, layout: Tensor, block: int, mode: str, *args: Any, **kwargs: Any) -> None:
        if mode not in ("sdd", "dsd", "dds"):
            raise NotImplementedError(f"mode must be sdd, dsd or dds, got {mode!r}")
        self.layout = layout
        self.block = block
        self.mode = mode
        self.blocks = BlockLayout(layout, block)
        settings: tuple[Any, ...] = args if _takes_device(args, kwargs) else (None, *args)
        self._configure(*settings, **kwargs)

    def _configure(
        self, device: Any = None, trans_a: bool = False, trans_b: bool = False, trans_c: bool = False
    ) -> None:
        self.device, self.trans_a, self.trans_b, self.trans_c = device, trans_a, trans_b, trans_c

    def __call__(self, a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
        axes = max(a.ndim, b.ndim)
        if axes > 4:
            raise ValueError(f"a and b may have at most 4 axes, got {list(a.shape)} and {list(b.shape)}")
        if a.dtype != b.dtype and not torch.is_autocast_enabled(a.device.type):
            raise ValueError(f"a is {a.dtype} and b is {b.dtype}; they must have one type")
        a, b = (x[(None,) * (4 - x.ndim)] for x in (a, b))
        if self.mode == "sdd":
            a, b = _transposed(a, self.trans_a), _transposed(b, self.trans_b)
            result = sparse.sdd(b.mT, a.mT, self.blocks) if self.trans_c else sparse.sdd(a, b, self.blocks)
        elif self.mode == "dsd":
            result = sparse.dsd(a, self.blocks, _transposed(b, self.trans_b), transpose=self.trans_a)
        else:
            result = sparse.dds(_transposed(a, self.trans_a), b, self.blocks, transpose=self.trans_b)
        if self.trans_c and self.mode != "sdd":
            result = result.mT.contiguous()
        result = result.squeeze(tuple(range(4 - axes))) if axes < 4 else result
        if out is not None and out.shape != result.shape:
            raise ValueError(f"out must have shape {list(result.shape)}, got {list(out.shape)}")
        return result if out is None else out.copy_(result)


def bias_or_mask(name: str, given: Tensor | None, mode: str) -> tuple[Tensor | None, Tensor | None]:
    """Returns the tensor as either a bias or a mask.

    In mode "add" a mask is a bias. In mode "mul" it hides where it is 0, and multiplies nothing.
    """
    if mode not in ("add", "mul"):
        raise ValueError(f"{name}_mode must be 'add' or 'mul', got {mode!r}")
    return (given, None) if mode == "add" or given is None else (None, given != 0)


class softmax:
    """`softmax(layout, block, device, is_dense=False)`, or 1.x's `softmax(layout, block)`, which works in place."""

    def __init__(self, layout: Tensor, block: int, *args: Any, **kwargs: Any) -> None:
        self.layout = layout
        self.block = block
        self.blocks = BlockLayout(layout, block)
        self.in_place = not _takes_device(args, kwargs)
        settings: tuple[Any, ...] = (None, False, *args) if self.in_place else args
        self._configure(*settings, **kwargs)

    def _configure(self, device: Any = None, is_dense: bool = False, bench: bool = False) -> None:
        """None of these changes the result."""
        self.device, self.is_dense, self.bench = device, is_dense, bench

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._masked_in_place(*args, **kwargs) if self.in_place else self._with_relative_logits(*args, **kwargs)

    def _masked_in_place(
        self,
        x: Tensor,
        scale: float = 1.0,
        rpe: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        attn_mask: Tensor | None = None,
        key_padding_mask_mode: str = "add",
        attn_mask_mode: str = "add",
        is_causal: bool = False,
    ) -> Tensor:
        key_bias, key_mask = bias_or_mask("key_padding_mask", key_padding_mask, key_padding_mask_mode)
        bias, mask = bias_or_mask("attn_mask", attn_mask, attn_mask_mode)
        biases = tuple(y for y in (rpe, None if key_bias is None else key_bias[:, None, None], bias) if y is not None)
        causal: dict[str, Any] = {"causal": True, "q_offset": 0} if is_causal else {}
        result = sparse.softmax(x, self.blocks, scale=float(scale), bias=biases, mask=mask, key_mask=key_mask, **causal)
        if x.requires_grad and x.is_leaf:  # autograd forbids overwriting it
            return result
        return x.copy_(result)

    def _with_relative_logits(
        self, a: Tensor, *, scale: float | Tensor = 1.0, rel_logits: Tensor | None = None, is_causal: bool = False
    ) -> Tensor:
        causal: dict[str, Any] = {"causal": True, "q_offset": 0} if is_causal else {}
        if rel_logits is None:
            return sparse.softmax(a, self.blocks, scale=float(scale), **causal)
        logits = a.to(sum_type(a.dtype)) * float(scale) + self._skewed(rel_logits)
        with torch.autocast(a.device.type, enabled=False):
            return sparse.softmax(logits, self.blocks, **causal).to(a.dtype)

    def _skewed(self, rel_logits: Tensor) -> Tensor:
        """Lays the relative logits out as the layout's values.

        Query `m` and key `n` read entry `extent - 1 - m + n` of row `m`, and 0 outside the row.
        """
        keep = self.blocks.by_head(rel_logits.device)
        extent = rel_logits.shape[-1]
        if rel_logits.ndim != 4 or rel_logits.shape[1:3] != (keep.shape[0], keep.shape[1] * self.block):
            raise self.blocks.misfit(
                "rel_logits", rel_logits, f"[B, {keep.shape[0]}, {keep.shape[1] * self.block}, extent]"
            )
        head, row, column = torch.nonzero_static(keep, size=self.blocks.nnz).T[..., None, None]
        within = torch.arange(self.block, device=keep.device)
        m, n = row * self.block + within[:, None], column * self.block + within
        entry = extent - 1 - m + n
        return torch.where((entry >= 0) & (entry < extent), rel_logits[:, head, m, entry.clamp(0, extent - 1)], 0)
