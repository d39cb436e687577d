"""`TransformerBlock`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from torch.utils.checkpoint import checkpoint

from tilewright.core.checks import FLOATS, INDICES, autocast_type, check_shape, check_tensor, integer
from tilewright.nn.linear import ActivatedLinear, Device, GatedMLP, Linear
from tilewright.nn.norm import LayerNorm, RMSNorm
from tilewright.ops.attention.api import LARGEST_HEAD, Window
from tilewright.ops.block import api
from tilewright.ops.block.problem import Attending, Branch, Design, Heads, Layer, Norm, Rotation
from tilewright.ops.gemm.checks import check_fp8
from tilewright.ops.rowwise.api import rope
from tilewright.runtime.torch_compat import hooks_of

NORMS: dict[str, Callable[..., Module]] = {"rms": RMSNorm, "layer": LayerNorm}
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class TransformerBlock(Module):
    """A pre-norm transformer layer that runs as one operation.

        x = x + project(attention(qkv(attention_norm(x))))
        x = x + mlp(mlp_norm(x))

    If one of these children has a hook or has been replaced, for example by PEFT, they are called one by one instead.

    Args:
        hidden: The width of the residual stream.
        heads: The number of query heads.
        mlp: The width of a `GatedMLP`. Or any module, such as an `MoE`. If that returns a tuple, the first is added to
            the stream, and the block returns the others too.
        key_heads: The number of key and value heads, by default `heads`.
        head_size: By default `hidden // heads`.
        activation: The MLP's, gated or not.
        norm: "rms" or "layer".
        eps: Of all the norms.
        head_norms: Whether each head of Q and K has a norm, `q_norm` and `k_norm`.
        bias: Whether the linear layers, and a LayerNorm, have biases.
        causal: As in `tw.attention`.
        window: Likewise.
        softcap: Likewise.
        attention_dropout: The rate for attention's probabilities, in training mode.
        dropout: The rate for each branch's result, in training mode.
        interleaved: As in `tw.rope`.
        recompute: Whether to keep only the input for the backward pass, as activation checkpointing does.
        fp8: Whether the linear layers multiply in FP8.
        device: Of the parameters.
        dtype: Likewise.
    """

    def __init__(
        self,
        hidden: int,
        heads: int,
        mlp: int | Module,
        *,
        key_heads: int | None = None,
        head_size: int | None = None,
        activation: str = "swiglu",
        norm: str = "rms",
        eps: float = 1e-5,
        head_norms: bool = False,
        bias: bool = False,
        causal: bool = True,
        window: Window | None = None,
        softcap: float | None = None,
        attention_dropout: float = 0.0,
        dropout: float = 0.0,
        interleaved: bool = False,
        recompute: bool = False,
        fp8: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.heads = heads = integer("heads", heads)
        self.key_heads = key_heads = heads if key_heads is None else integer("key_heads", key_heads)
        if min(heads, key_heads) < 1 or heads % key_heads:
            raise ValueError(f"heads must be a positive multiple of key_heads, got {heads} and {key_heads}")
        self.head_size = size = (
            integer("hidden", hidden) // heads if head_size is None else integer("head_size", head_size)
        )
        if not 0 < size <= LARGEST_HEAD:
            raise ValueError(f"head_size must be from 1 to {LARGEST_HEAD}, got {size}")
        if norm not in NORMS:
            raise ValueError(f'norm must be "rms" or "layer", got {norm!r}')
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, got {dropout}")
        if eps < 0:
            raise ValueError(f"eps must not be negative, got {eps}")
        self.causal = causal
        self.window = tuple(window) if isinstance(window, list) else window
        self.softcap = softcap
        self.interleaved = interleaved
        self.attention_dropout, self.dropout, self.recompute = attention_dropout, dropout, recompute
        where: dict[str, Any] = {"device": device, "dtype": dtype}
        make_norm = functools.partial(NORMS[norm], eps=eps, **where, **{"bias": bias} if norm == "layer" else {})
        self.attention_norm, self.mlp_norm = make_norm(hidden), make_norm(hidden)
        self.qkv = Linear(hidden, (heads + 2 * key_heads) * size, bias, fp8=fp8, **where)
        self.q_norm, self.k_norm = (make_norm(size) if head_norms else None for _ in range(2))
        self.project = Linear(heads * size, hidden, bias, fp8=fp8, **where)
        self.mlp = (
            mlp
            if isinstance(mlp, Module)
            else GatedMLP(hidden, mlp, activation=activation, bias=bias, fp8=fp8, **where)
        )

    def forward(
        self,
        x: Tensor,
        cos: Tensor | None = None,
        sin: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        attend: Attend | None = None,
    ) -> Any:
        """The stream after this layer, with `x`'s shape and type.

        Args:
            x: `[B, S, hidden]`.
            cos: `[S, R/2]` or `[B, S, R/2]`, as in `tw.rope`. Without it, nothing is rotated.
            sin: Likewise.
            mask: `[B, S]`, boolean. Keys where it is false are hidden.
            cu_seqlens: The offsets of packed sequences, which count through the rows, as in `tw.attention_varlen`.
            attend: A function of Q, K and V, each `[B, H, S, D]`, to call in place of `tw.attention`. It may keep a
                cache, or be distributed. With gradients, the block then runs as several operations.
        """
        check_tensor("x", x, FLOATS)
        check_shape("x", x, "[B, S, hidden]", (None, None, self.qkv.in_features))
        rotation = self._rotation(x, cos, sin)
        attending = self._attending(x, mask, cu_seqlens, attend)
        layer = self._layer(x)
        is_one_node = layer is not None and layer.design.mlp is not None and attend is None and api.is_fused(x, layer)
        if self.recompute and not is_one_node and torch.is_grad_enabled():
            return checkpoint(self._run, x, layer, rotation, attending, attend, use_reentrant=False)
        return self._run(x, layer, rotation, attending, attend, self.recompute)

    def _run(
        self,
        x: Tensor,
        layer: Layer | None,
        rotation: Rotation | None,
        attending: Attending,
        attend: Attend | None,
        recomputes: bool = False,
    ) -> Any:
        if layer is None:
            x = self._attention_by_parts(x, rotation, attend or functools.partial(api.attend, attending, None))
        elif attend is None:
            x = api.block(x, layer, rotation, attending, recomputes)
        else:
            x = api.block_around(x, layer, rotation, attend)
        if layer is not None and layer.design.mlp is not None:
            return x
        result = self.mlp(self.mlp_norm(x))
        return (self._joined(x, result[0]), *result[1:]) if isinstance(result, tuple) else self._joined(x, result)

    def _attention_by_parts(self, x: Tensor, rotation: Rotation | None, attend: Attend) -> Tensor:
        counts = self.heads, self.key_heads, self.key_heads
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(2, (sum(counts), -1)).transpose(1, 2).split(counts, 1)
        q, k = (y if norm is None else norm(y) for y, norm in ((q, self.q_norm), (k, self.k_norm)))
        if rotation is not None:
            q, k = rope(q, k, rotation.cos, rotation.sin, interleaved=self.interleaved)
        return self._joined(x, self.project(attend(q, k, v).transpose(1, 2).flatten(2)))

    def _joined(self, x: Tensor, result: Tensor) -> Tensor:
        return x + F.dropout(result, self.dropout, self.training)

    def _layer(self, x: Tensor) -> Layer | None:
        """`None` unless a block can stand for the attention's children. It has an MLP if it can for those too."""
        parts: dict[str, Any] = {
            name: y for name, y in self._modules.items() if y is not None and not name.startswith("mlp")
        }
        of_mlp = {"mlp_norm": self.mlp_norm, **{f"mlp.{name}": y for name, y in self.mlp._modules.items()}}
        if not _are_plain(parts, x):
            return None
        if type(self.mlp) is GatedMLP and not _is_altered(self.mlp) and _are_plain(of_mlp, x):
            mlp: Any = self.mlp
            parts |= (
                of_mlp
                if mlp.up.fp8 == mlp.down.fp8 == self.qkv.fp8 and mlp.up.activation and not mlp.down.activation
                else {}
            )
        if self.qkv.fp8 != self.project.fp8 or self.qkv.activation or self.project.activation:
            return None
        if self.qkv.fp8:
            check_fp8(x.device)
        # These are read as attributes, since under FSDP1 and `DataParallel` they are not parameters.
        named = {f"{path}.{name}": getattr(y, name, None) for path, y in parts.items() for name in ("weight", "bias")}
        tensors = {name: y for name, y in named.items() if y is not None}
        return Layer(
            self._design(parts), tuple(tensors), tuple(tensors.values()), autocast_type(x) or x.dtype, self.qkv.fp8
        )

    def _design(self, parts: dict[str, Any]) -> Design:
        norms = {
            name: Norm(name, y.eps, centred=type(y) is LayerNorm) for name, y in parts.items() if name.endswith("norm")
        }
        size = self.head_size
        dropout = self.dropout if self.training else 0.0
        design = Design(
            size,
            Heads("qkv", self.heads, 0, size, norms.get("q_norm")),
            Heads("qkv", self.key_heads, self.heads * size, size, norms.get("k_norm")),
            Heads("qkv", self.key_heads, (self.heads + self.key_heads) * size, size),
            Branch("project", norms["attention_norm"], dropout=dropout),
            interleaved=self.interleaved,
        )
        if "mlp.up" not in parts:
            return design
        mlp = Branch("mlp.down", norms["mlp_norm"], dropout=dropout)
        return design._replace(mlp=mlp, up=("mlp.up",), activation=parts["mlp.up"].activation)

    def _rotation(self, x: Tensor, cos: Tensor | None, sin: Tensor | None) -> Rotation | None:
        if cos is None and sin is None:
            return None
        check_tensor("cos", cos, FLOATS, x)
        check_tensor("sin", sin, FLOATS, x)
        assert cos is not None and sin is not None
        leading = (1 if cos.shape[0] == 1 else x.shape[0],) if cos.ndim == 3 else ()
        check_shape("cos", cos, "[B, S, R/2]" if leading else "[S, R/2]", (*leading, x.shape[1], None))
        check_shape("sin", sin, "cos.shape", tuple(cos.shape))
        if not 0 < 2 * cos.shape[-1] <= self.head_size:
            raise ValueError(
                f"cos has {cos.shape[-1]} columns, one for each pair of a head's {self.head_size} channels"
            )
        cos, sin = (y.detach() if leading else y.detach()[None] for y in (cos, sin))
        return Rotation(cos, sin, cos.shape[-1])

    def _attending(self, x: Tensor, mask: Tensor | None, offsets: Tensor | None, attend: Attend | None) -> Attending:
        if (mask is not None) + (offsets is not None) + (attend is not None) > 1:
            raise ValueError("give at most one of mask, cu_seqlens and attend")
        if mask is not None:
            check_tensor("mask", mask, (torch.bool,), x)
            check_shape("mask", mask, "[B, S]", tuple(x.shape[:2]))
        if offsets is not None:
            check_tensor("cu_seqlens", offsets, INDICES, x)
            if offsets.ndim != 1 or not offsets.shape[0]:
                raise ValueError(f"cu_seqlens must have shape [sequences + 1], got {list(offsets.shape)}")
        keys: Any = self.causal, self.window, None, None if mask is None else mask[:, None, None], offsets
        return Attending(*keys)._replace(softcap=self.softcap, dropout=self.attention_dropout if self.training else 0.0)


def _is_altered(module: Module) -> bool:
    return bool(hooks_of(module)) or "forward" in module.__dict__


def _are_plain(parts: dict[str, Any], x: Tensor) -> bool:
    """Whether reading their parameters is as good as calling them."""
    for name, part in parts.items():
        if _is_altered(part) or type(part) not in (
            (RMSNorm, LayerNorm) if name.endswith("norm") else (Linear, ActivatedLinear)
        ):
            return False
        if name.endswith("norm"):
            if part.eps is None or len(part.normalized_shape) != 1:
                return False
        elif part.weight.dtype not in (x.dtype, torch.float32) and autocast_type(x) is None:
            return False
    return True
