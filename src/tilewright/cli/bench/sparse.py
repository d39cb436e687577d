"""Benchmark rows for the block-sparse operations. Only the work that is kept counts."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright.cli.bench import attention
from tilewright.cli.bench.contest import Contest, backward, forward, random

SIDE = 8192


def random_keep(*shape: int, density: float = 0.1) -> Tensor:
    return (torch.rand(shape, generator=torch.Generator().manual_seed(0)) < density).to("cuda")


def product(mode: str, block: int) -> Contest:
    from torch.sparse import _triton_ops

    layout = tw.BlockLayout(random_keep(SIDE // block, SIDE // block), block)
    values, a, b = random(1, layout.nnz, block, block), random(1, 1, SIDE, SIDE), random(1, 1, SIDE, SIDE)
    warnings.filterwarnings("ignore", ".*(Sparse BSR tensor support|Sparse invariant|bsr_dense_addmm).*")
    rows = torch.nn.functional.pad(layout.keep.sum(1).cumsum(0), (1, 0))
    bsr = torch.sparse_bsr_tensor(
        rows, layout.keep.nonzero()[:, 1].contiguous(), values[0], (SIDE, SIDE), check_invariants=True
    )
    if mode == "sdd":
        ours = forward(tw.sparse.sdd, a, b.mT, layout)
        peers = {"sampled_addmm": forward(_triton_ops.sampled_addmm, bsr, a[0, 0], b[0, 0].T, beta=0.0)}
    elif mode == "dsd":
        ours = forward(tw.sparse.dsd, values, layout, b)
        peers = {"bsr_dense_mm": forward(_triton_ops.bsr_dense_mm, bsr, b[0, 0])}
    else:  # a linear layer with a sparse weight, which PyTorch computes transposed
        ours = forward(tw.sparse.dds, a, values, layout, transpose=True)
        peers = {"bsr_dense_mm": forward(_triton_ops.bsr_dense_mm, bsr, a[0, 0].T)}
    return Contest(2 * SIDE**3 * layout.density, ours, peers | {"dense cuBLAS": forward(torch.mm, a[0, 0], b[0, 0])})


def skewed() -> Contest:
    """The peer is our own product on a uniform layout with as many blocks."""
    generator = torch.Generator().manual_seed(0)
    layout = tw.sparse.patterns.bigbird(
        16384, 64, global_blocks=2, random=3, heads=16, generator=generator, device="cuda"
    )
    uniform = tw.BlockLayout(
        layout.keep.flatten()[torch.randperm(layout.keep.numel(), generator=generator)].view_as(layout.keep), 64
    )
    values, b = random(1, layout.nnz, 64, 64), random(1, 16, 16384, 128)
    peers = {"uniform": forward(tw.sparse.dsd, values, uniform, b)}
    return Contest(2 * values.numel() * 128, forward(tw.sparse.dsd, values, layout, b), peers)


def softmax(which: str) -> Contest:
    """The peer copies as many bytes as the pass must move, so the ratio is one of bandwidths."""
    layout = tw.BlockLayout(random_keep(16, SIDE // 64, SIDE // 64), 64)
    values = random(1, layout.nnz, 64, 64)
    function = partial(tw.sparse.softmax, layout=layout)
    source = random(values.numel() * (2 if which == "forward" else 3) // 2)
    ours = forward(function, values) if which == "forward" else backward(function, [values], random(*values.shape))
    return Contest(0, ours, {"copy": forward(Tensor.copy_, torch.empty_like(source), source)})


def attention_layout(heads: int, length: int, block: int) -> tw.BlockLayout:
    side = length // block
    return tw.BlockLayout(random_keep(heads, side, side) | torch.eye(side, dtype=torch.bool, device="cuda"), block)


def flex(layout: tw.BlockLayout) -> dict[str, attention.Attend]:
    from torch.nn.attention.flex_attention import BlockMask, flex_attention

    keep = layout.keep[None].int()
    counts, indices = keep.sum(3).int(), keep.argsort(dim=3, descending=True, stable=True).int()
    blocks = BlockMask.from_kv_blocks(
        torch.zeros_like(counts), torch.zeros_like(indices), counts, indices, layout.block
    )
    attend = partial(torch.compile(flex_attention, dynamic=False), block_mask=blocks)
    if layout.block == 128:
        return {"Flex": attend}
    tiles: dict[str, Any] = {"BLOCK_M": layout.block, "BLOCK_N": layout.block}  # its default warps suit larger ones
    return {f"Flex, {n} warps": partial(attend, kernel_options=tiles | {"num_warps": n}) for n in (2, 4, 8)}


def sparse_attention(block: int, which: str) -> Contest:
    shape = attention.Shape(1, length=16384)
    layout = attention_layout(16, 16384, block)
    peers = flex(layout) if block == 128 or (block > 16 and which == "forward") else {"dense": tw.attention}
    return attention.contest(
        which, shape.flop(layout.density), shape.inputs(), partial(tw.attention, layout=layout), peers
    )


def building() -> Contest:
    """Making a layout, beside the attention that uses it, whose time includes listing each tile's blocks."""
    layout = attention_layout(16, 65536, 128)
    inputs = attention.Shape(1, length=65536).inputs()

    def build() -> Tensor:
        return tw.BlockLayout(layout.keep, 128).keep[0, 0].float()

    return Contest(0, forward(build), {"attention": forward(tw.attention, *inputs, layout=layout)})


ROWS: dict[str, Callable[[], Contest]] = {
    **{
        f"sparse/{mode}/block-{block}": partial(product, mode, block)
        for mode in ("dsd", "dds", "sdd")
        for block in (16, 32, 64, 128)
    },
    "sparse/dsd/bigbird": skewed,
    **{f"sparse/softmax/{which}": partial(softmax, which) for which in ("forward", "backward")},
    **{
        f"sparse/attention/{which}/block-{block}": partial(sparse_attention, block, which)
        for which in ("forward", "backward")
        for block in (16, 32, 64, 128)
    },
    "sparse/building": building,
}
