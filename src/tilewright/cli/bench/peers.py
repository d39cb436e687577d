"""Other libraries' kernels, behind our calling conventions. Each is imported when it is first called, so a row names
the ones that are missing."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

Peer = Callable[..., Any]
SDPA = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "FA2": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
FLASH = {"FA3": "flash_attn_interface", "FA4": "flash_attn.cute"}


@functools.cache
def imported(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def sdpa(*names: str, **options: Any) -> dict[str, Peer]:
    function: Peer = F.scaled_dot_product_attention

    def attend(name: str, q: Tensor, k: Tensor, v: Tensor, *mask: Tensor) -> Tensor:
        with sdpa_kernel(SDPA[name]):
            return function(q, k, v, *mask, enable_gqa=q.shape[1] != k.shape[1], **options)

    return {name: functools.partial(attend, name) for name in names}


def varlen(offsets: Tensor, longest: int, left: int = -1) -> dict[str, Peer]:
    """PyTorch's FlashAttention-2 on causal packed sequences."""
    from torch.nn.attention.varlen import varlen_attn

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Any:
        return varlen_attn(q, k, v, offsets, offsets, longest, longest, window_size=(left, 0))

    return {"varlen_attn": attend}


def flash_attention(
    left: int | None = None, offsets: Tensor | None = None, longest: int = 0, **options: Any
) -> dict[str, Peer]:
    """FlashAttention-3 and -4. `left` is a causal window's, and `offsets` are those of packed sequences."""

    def attend(name: str, *inputs: Tensor) -> Tensor:
        given = options | ({} if left is None else {"window_size": (left, 0)})
        if offsets is None:
            returned = imported(FLASH[name], "flash_attn_func")(*(x.transpose(1, 2) for x in inputs), **given)
        else:
            given |= {
                "cu_seqlens_q": offsets,
                "cu_seqlens_k": offsets,
                "max_seqlen_q": longest,
                "max_seqlen_k": longest,
            }
            returned = imported(FLASH[name], "flash_attn_varlen_func")(*inputs, **given)
        out = returned[0] if isinstance(returned, tuple) else returned
        return out.transpose(1, 2) if offsets is None else out

    return {name: functools.partial(attend, name) for name in FLASH}


def flex(length: int, keep: Callable[..., Tensor] | None, batch: int | None = None, **options: Any) -> dict[str, Peer]:
    """Compiled FlexAttention. A fourth input is a bias."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    blocks = None if keep is None else create_block_mask(keep, batch, None, length, length, device="cuda")

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Any:
        if bias is not None:
            return flex_attention(q, k, v, lambda score, b, h, i, j: score + bias[0, h, i, j], blocks, **options)
        return flex_attention(q, k, v, block_mask=blocks, **options)

    return {"Flex": torch.compile(attend, dynamic=False)}


def quack_matmul(a: Tensor, b: Tensor, **options: Any) -> Tensor:
    """Calls QuACK's GEMM in its default configuration, since tuning it takes minutes for each shape."""
    return imported("quack.gemm_interface", "gemm")(a, b, tuned=False, **options)


def quack_swiglu(x: Tensor, weight: Tensor) -> Tensor:
    """Keeps the pre-activation, as we do with gradients on. Its gate's columns are interleaved."""
    return imported("quack.gemm_interface", "gemm_act")(
        x.detach(), weight.detach().T, activation="swiglu", tuned=False
    )[1]


def liger_swiglu(x: Tensor, weight: Tensor) -> Tensor:
    return imported("liger_kernel.ops.swiglu", "LigerSiLUMulFunction").apply(
        *(F.linear(x, half) for half in weight.chunk(2))
    )


def sonic_moe(ids: Tensor) -> Peer:
    tokens = torch.arange(len(ids), device=ids.device, dtype=torch.int32).repeat_interleave(ids.shape[1])
    experts = ids.flatten().int()

    def layer(x: Tensor, weights: Tensor, up: Tensor, down: Tensor) -> Tensor:
        swiglu, stream = imported("sonicmoe.enums", "ActivationType").SWIGLU, torch.cuda.current_stream().cuda_stream
        parameters = up.permute(1, 2, 0), None, down.permute(1, 2, 0), None
        run = imported("sonicmoe", "moe_general_routing_inputs")
        return run(x, weights.flatten(), tokens, experts, *parameters, len(up), stream, swiglu)[0]

    return layer
