"""Builds a launch's `Work` and `Config` from a call's tensors and options, for every kernel backend."""

import dataclasses
import functools
import math
from typing import TypeVar

import torch
from torch import Tensor

from tilewright.core.checks import HALVES
from tilewright.core.functions.program import parsed
from tilewright.ops.attention.kernels import block_lists, generated
from tilewright.ops.attention.kernels.block import number
from tilewright.ops.attention.kernels.scheduler import Config, Pages, Score, View, Work
from tilewright.ops.attention.kernels.terms import Term, terms_for
from tilewright.ops.attention.problem import (
    Options,
    Tensors,
    hides_blocks,
    is_plain,
    key_count,
    laid_out_like,
    scale_of,
    sequence_count,
)
from tilewright.ops.common import ragged
from tilewright.runtime.arguments import Constant, Size, optional, strided, table, without_broadcast
from tilewright.runtime.integers import cdiv, next_power_of_two
from tilewright.runtime.lengths import computed, larger, smaller
from tilewright.runtime.plan import Plan

L2_BYTES = 16 * 2**20  # The heads that run side by side may keep this much in L2.
LAST_WAVES = 2
COMPILE = {"enable_fp_fusion": False}  # see `score`

AnyConfig = TypeVar("AnyConfig", bound=Config)


def why_not_in_gluon(t: Tensors, options: Options) -> str | None:
    if options.tile not in HALVES:
        return f"it multiplies float16 and bfloat16 tiles, not {options.tile}"
    if options.accumulator != torch.float32:
        return f"it sums in float32, not {options.accumulator}"
    if (head_size := max(t.q.shape[3], t.v.shape[3])) > 256:
        return f"it takes head sizes up to 256, not {head_size}"
    return None


def view(tensor: Tensor) -> View:
    return View(*strided(tensor), Size(tensor.shape[3]))


def optional_view(tensor: Tensor | None) -> View | None:
    return None if tensor is None else view(tensor)


def paged(found: View, t: Tensors) -> View:
    """A view of `k` or `v`, with the page table if there is one."""
    if t.page_table is None:
        return found
    count, _, size, _ = t.k.shape
    size = Constant(size) if size <= 256 else size
    return found._replace(pages=Pages(table(t.page_table), size, count))


def split_parts(t: Tensors, options: Options) -> int:
    return cdiv(key_count(t), options.split) if options.split else 1


def allocate_like(plan: Plan, x: Tensor, dtype: torch.dtype, width: int | None = None) -> Tensor:
    shape, strides = laid_out_like(x, width or x.shape[3])
    return plan.empty(shape, dtype, strides)


def in_tile_type(plan: Plan, t: Tensors, options: Options) -> Tensors:
    q, k, v = (x if x.dtype == options.tile else plan.copy(x, options.tile) for x in t[:3])
    return t._replace(q=q, k=k, v=v)


def pack_gqa(t: Tensors, options: Options, rows: int) -> int:
    """How many of a group's query heads to put in a tile of `rows`, when a sequence's own queries cannot fill it."""
    if (
        t.cu_q is not None
        or t.keep is not None
        or options.mask_mod
        or (t.mask is not None and without_broadcast(t.mask).shape[1] > 1)
    ):
        return 1
    return max(min(next_power_of_two(t.q.shape[1] // t.k.shape[1]), rows // next_power_of_two(t.q.shape[2])), 1)


def bias_matrix(t: Tensors) -> Tensor | None:
    """The bias, if it varies along both queries and keys and is worth a pipeline."""
    if t.bias is None or t.bias.element_size() > 4 or t.q.shape[2] < 16:
        return None
    bias = without_broadcast(t.bias)
    return bias if bias.shape[2] > 1 and bias.shape[3] > 1 else None


def is_uneven(t: Tensors, options: Options) -> bool:
    """Whether tiles differ in their amount of work."""
    return hides_blocks(t, options) or any(x is not None for x in (options.left, options.right, t.cu_q))


def scale_log2_of(t: Tensors, options: Options) -> float:
    return number(math.log2(math.e) * (scale_of(t, options) if is_plain(t, options) else 1.0), options)


def _mask_mod(t: Tensors, options: Options) -> Term:
    text = options.mask_mod
    return Term(generated.state_of(text, t, options), generated.function(text, parsed(text).value))


def score_of(t: Tensors, options: Options) -> Score:
    real = functools.partial(number, options=options)
    mask = None if t.mask is None else without_broadcast(t.mask).view(torch.uint8)
    return Score(
        scale=real(scale_of(t, options)),
        scale_log2=scale_log2_of(t, options),
        terms=terms_for(t, options),
        bias=optional(t.bias, vectors=True),
        sinks=None if t.sinks is None else table(t.sinks),
        mask=None if mask is None else block_lists.mask_view(mask),
        mask_mod=_mask_mod(t, options) if options.mask_mod else None,
        keep=None if t.keep is None else table(t.keep.view(torch.uint8)),
        block=None if t.keep is None else Constant(options.block),
        key_start=None if t.key_start is None else table(t.key_start),
        key_end=None if t.key_end is None else table(t.key_end),
        seed=t.seed,
        drop_below=None if t.seed is None else computed(int, options.dropout * 2**31),
        keep_scale=None if t.seed is None else real(1 / (1 - options.dropout)),
    )


def side_by_side(t: Tensors, options: Options, config: Config, share: int) -> int:
    """How many heads' walks to interleave, so that long tiles come first and what they read stays in L2."""
    rows = 2 * share * t.q.shape[2] if config.by_keys else key_count(t)  # the sum for dQ doubles a query's bytes
    if t.cu_q is not None:
        rows //= max(sequence_count(t), 1)
    if t.key_start is not None:  # a tile stays within its document
        rows //= 4
    budget = L2_BYTES
    if config.in_order:  # the fewer of a head's tiles run at once, the less they wait for each other
        budget *= 4 if is_uneven(t, options) else 2
    size = max(rows * (t.q.shape[3] + t.v.shape[3]) * options.tile.itemsize, 1)
    # A group's tiles are so long that up to four heads side by side gain more in balance than they lose in L2.
    return larger(larger(budget // size, smaller(min(share, 4) * budget // size, 4)), 1)


def blocks_of_queries(plan: Plan, t: Tensors, options: Options, queries: int) -> tuple[Work, Config]:
    """Plans the work of a kernel that takes each block of queries once, and computes no score."""
    bare = options._replace(
        left=None, right=None, softcap=None, extra_names="", extra_numbers=(), score_mod="", mask_mod=""
    )
    tensors = Tensors(t.q, t.k, t.v, cu_q=t.cu_q, cu_k=t.cu_k, seed=t.seed)
    work, config = work_of(plan, tensors, bare, Config(queries, queries))
    return work._replace(together=1, last=0), config


def work_of(
    plan: Plan, t: Tensors, options: Options, config: AnyConfig, share: int = 1, lists: bool = True, bits: bool = False
) -> tuple[Work, AnyConfig]:
    """Completes `config`, which needs only its tile shape and orientation. With `bits`, see `mask_bits`."""
    _, heads, q_len, _ = t.q.shape
    key_heads = t.k.shape[1]
    k_len = key_count(t)
    sequences = sequence_count(t)
    group = heads // key_heads
    packed = t.cu_q is not None
    config = dataclasses.replace(config, packed=packed, plain=is_plain(t, options), shared=share > 1)
    config = dataclasses.replace(config, split=int(options.split))
    parts = split_parts(t, options)
    own_len, own_block = (k_len, config.keys) if config.by_keys else (q_len, config.queries // config.pack_gqa)
    tile_heads = heads // share if config.by_keys else key_heads * cdiv(group, config.pack_gqa)
    blocks = (
        ragged.most_tiles(own_len, sequences, own_block) if packed else sequences * parts * cdiv(own_len, own_block)
    )
    q_groups = k_groups = None
    if t.cu_q is not None and t.page_table is not None:  # `single_queries` takes the sequences with one
        q_groups = plan.once(ragged.cut, t.cu_q, q_len, own_block, 2)
    elif t.cu_q is not None:
        q_groups = k_groups = plan.once(ragged.cut, t.cu_q, q_len, own_block)
        if t.cu_k is not None or k_len != q_len:
            k_groups = plan.once(ragged.cut, t.cu_q if t.cu_k is None else t.cu_k, k_len, own_block)
    if blocks * tile_heads >= 2**30:
        raise ValueError(f"this attention has {blocks * tile_heads} tiles, and the limit is 2^30")
    together = 1
    last = 0
    lanes = tile_heads * (1 if packed else sequences * parts)
    if is_uneven(t, options) or config.in_order:
        together = side_by_side(t, options, config, share) * (1 if config.by_keys else tile_heads // key_heads)
    if options.right is not None and options.left is None and not packed:  # the longest tiles are twice the mean
        last = cdiv(LAST_WAVES * plan.target.sms, larger(cdiv(own_len, own_block), 1))
        last = last if last > together else 0
    matrices = t.bias is not None or (t.mask is not None and without_broadcast(t.mask).shape[2] > 1)
    work = Work(
        sequences=sequences,
        parts=parts if options.split else Constant(1),
        heads=heads,
        group=group,
        share=share,
        q_len=q_len,
        k_len=Size(k_len) if matrices else k_len,
        key_lengths=None if t.key_lengths is None else table(t.key_lengths),
        q_offset=None if t.q_offsets is None else table(t.q_offsets),
        fixed_offset=k_len - q_len if options.q_offset is None else options.q_offset,
        q_groups=q_groups,
        k_groups=k_groups,
        tile_heads=tile_heads,
        together=smaller(together, lanes),
        last=smaller(last, lanes),
        tiles=blocks * tile_heads,
        left=options.left,
        right=options.right,
        lists=None,
        score=score_of(t, options),
    )
    common = Config(**{field.name: getattr(config, field.name) for field in dataclasses.fields(Config)})
    return block_lists.with_lists(plan, work, common, options.mask_mod, bits) if lists else work, config
