"""Tile shapes for the Hopper kernels, and the stages that then fit in shared memory.

The keys in a block of the forward pass follow from the head sizes and options alone. That keeps a sequence's bits
independent of its batch.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

from tilewright.ops.attention.kernels import planning, query_sum
from tilewright.ops.attention.kernels.planning import bias_matrix
from tilewright.ops.attention.kernels.scheduler import Config
from tilewright.ops.attention.kernels.strategy import Rates
from tilewright.ops.attention.problem import (
    Backward,
    Options,
    Tensors,
    hides_blocks,
    is_light,
    reads_by_key,
    sequence_count,
    terms_of,
)
from tilewright.runtime.arguments import misalignment
from tilewright.runtime.integers import next_power_of_two, round_up
from tilewright.runtime.target import Target
from tilewright.runtime.triton_compat import OLDER_PTXAS

STAGING_BYTES = 8192  # A staging buffer has 64 rows of 128 bytes.
BOOKKEEPING_BYTES = 1024  # The barriers take these, with the arguments that are handed to each role.
RESERVED_BYTES = 1024  # The driver reserves these for each program.
# Shared memory that is left over buys one more stage of each of these, in this order, for as long as it lasts.
QUERY_TILE_PRIORITY = ("k", "v", "staging", "bias", "q", "staging", "k", "v")
KEY_TILE_PRIORITY = ("q", "do", "staging", "bias", "kv", "staging", "q", "do")
PRIORITY_WITHOUT_STAGING = ("q", "do", "bias", "q", "do")
SHORT_SEQUENCE = 768  # A short sequence has at most this many keys.
ANY_ORDER_FROM = 1024  # dQ is summed in any order once a query sees this many keys.


@dataclass(frozen=True)
class HopperConfig(Config):
    resident: int = 1  # This many programs share an SM.
    consumers: int = 2  # Each consumer is a warpgroup with 64 of the tile's own rows.
    producer_registers: int = 24  # Each of the producer's threads keeps this many registers.
    value_size: int = 0  # Dv, padded
    head_used: int = 0  # D and Dv, as far as the products go along them
    value_used: int = 0
    q_stages: int = 1  # Each pipeline in `transfers` has its number of stages.
    k_stages: int = 1
    v_stages: int = 1
    kv_stages: int = 1
    do_stages: int = 1
    pair_stages: int = 1
    bias_stages: int = 0  # This is 0 unless the bias comes through TMA.
    score_stages: int = 0  # These hold dS, in a kernel that also sums dQ.
    planes: int = 3  # `statistics` has three planes, or five with each query's limits.
    reads_ahead: bool = True  # Whether the planes are read under the products, which takes 16 registers for each.
    staging: int = 0  # Each consumer has this many staging buffers. With none, results are stored from registers.


def pieces(size: int) -> tuple[int, ...]:
    """Tile sides are powers of two, so a head of 192 is multiplied in two pieces."""
    return (128, 64) if 128 < size <= 192 else (padded(size),)


def padded(size: int) -> int:
    return max(next_power_of_two(size), 64)


def used(size: int) -> int:
    """Heads of 72 to 96 lie in tiles of 128, whose last columns are left out of the products."""
    return int(round_up(size, 16)) if 64 < size <= 96 else sum(pieces(size))


def head_sizes(t: Tensors) -> tuple[int, int]:
    return sum(pieces(t.q.shape[3])), padded(t.v.shape[3])


def forward_config(target: Target, t: Tensors, options: Options) -> HopperConfig:
    head, value = head_sizes(t)
    keys = 64 if max(head, value) == 256 or (head == 192 and t.bias is not None) or reads_by_key(options) else 128
    config = HopperConfig(128, keys)
    if options.block == 64:
        config = HopperConfig(64, 64, consumers=1)
    elif t.cu_q is None and t.q.shape[2] <= 64:
        config = HopperConfig(
            64, keys, consumers=1, pack_gqa=planning.pack_gqa(t, options, 64) if bias_matrix(t) is None else 1
        )
    elif head + value == 128 and is_short(t, options):
        config = HopperConfig(64, keys, resident=2, consumers=1)
    crowded = any(x is not None for x in (t.mask, t.bias, t.key_start, options.left)) or max(head, value) > 128
    # Given more registers, ptxas moves half of the softmax out from under the products, which costs more than a spill.
    if value == 64 or (OLDER_PTXAS and config.consumers == 2 and not crowded):
        config = dataclasses.replace(config, producer_registers=40)
    stage_bytes = {"q": 2 * config.queries * head, "k": 2 * config.keys * head, "v": 2 * config.keys * value}
    return fitted(target, t, options, config, stage_bytes, QUERY_TILE_PRIORITY)


def is_short(t: Tensors, options: Options) -> bool:
    """Whether tiles take so few steps that fetching their instructions is the limit. Two consumers have a copy of those
    each, where two programs share one. But these read K and V twice, which is slow unless rows are whole sectors."""
    plain = is_light(t, options) and not hides_blocks(t, options) and t.cu_q is None
    return plain and t.k.shape[2] <= SHORT_SEQUENCE and t.k.shape[3] % 16 == t.v.shape[3] % 16 == 0


def queries_config(target: Target, t: Tensors, options: Options) -> HopperConfig:
    head, value = head_sizes(t)
    config = HopperConfig(128, 128 if is_light(t, options) and max(head, value) <= 128 and t.k.shape[2] > 256 else 64)
    if needs_small_tiles(t, options):
        config = HopperConfig(64, 64, consumers=1)
    stage_bytes = {"q": 2 * config.queries * (head + value), "k": 2 * config.keys * head, "v": 2 * config.keys * value}
    return fitted(target, t, options, config, stage_bytes, QUERY_TILE_PRIORITY)


def finds_deltas(b: Backward) -> bool:
    """Whether a tile of queries has the registers for its rows of O, and can read them and their remainder as words."""
    if b.remainder is not None:
        rows_are_words = all(x.stride(3) == 1 and not misalignment(x) for x in (b.out, b.remainder))
        steps = b.out.shape[3], *b.out.stride()[:3], *b.remainder.stride()[:3]
        if not rows_are_words or any(step % 4 for step in steps) or b.out.dtype != b.inputs.q.dtype:
            return False
    return max(head_sizes(b.inputs)) <= 192


def keys_config(target: Target, t: Tensors, options: Options, with_queries: bool) -> HopperConfig:
    """Configures the kernel that sums dV, or dK, or both. With `with_queries` it also sums dQ."""
    head, value = head_sizes(t)
    planes = 3 if t.key_start is None and options.left is None else 5
    config = HopperConfig(64, 128, by_keys=True, planes=planes)
    if 64 < max(t.q.shape[3], t.v.shape[3]) <= 80:  # At these sizes the consumers have registers to spare.
        config = dataclasses.replace(config, producer_registers=40)
    if with_queries:
        config = dataclasses.replace(config, queries=queries_with_shares(t, options))
    config = dataclasses.replace(config, reads_ahead=config.queries == 64 and not has_terms(t, options))
    scratch, priority = 0, KEY_TILE_PRIORITY
    if with_queries:  # dQ's shares need room, and so do the blocks of dS, which double as staging buffers.
        stages = 2 if config.queries == 128 or bias_matrix(t) is not None else 3
        config = dataclasses.replace(config, in_order=not takes_any_order(t, options), score_stages=stages)
        scratch = config.queries * (4 * head + 2 * stages * config.keys)
        priority = PRIORITY_WITHOUT_STAGING
    elif takes_a_pair(t, options):
        config, scratch = dataclasses.replace(config, keys=64), 4 * 64 * config.queries
    elif needs_small_tiles(t, options):
        config = dataclasses.replace(config, keys=64, consumers=1)
    if head + value > 256 and options.needs_grad.k and options.needs_grad.v and not takes_a_pair(t, options):
        config = dataclasses.replace(config, queries=32)  # dK and dV take 160 of a thread's registers
    stage_bytes = {
        "kv": 2 * config.keys * (head + (value if options.needs_grad.k else 0)) + scratch,
        "q": config.queries * (2 * head + 4 * config.planes),
        "do": 2 * config.queries * value,
    }
    return fitted(target, t, options, config, stage_bytes, priority)


def takes_bias_gradient(target: Target, t: Tensors) -> bool:
    """Whether `backward_bias` serves: for a matrix whose rows TMA can store, and whose tiles fill the GPU."""
    if t.bias is None or bias_matrix(t) is None or max(head_sizes(t)) > 128:
        return False
    row_bytes = t.bias.shape[3] * t.bias.element_size()
    return row_bytes % 16 == 0 and t.bias.numel() >= target.sms * 128 * 128


def bias_config(target: Target, t: Tensors) -> HopperConfig:
    assert t.bias is not None
    keys = 256 // t.bias.element_size()
    width = max(head_sizes(t))
    stages = (target.shared_memory - BOOKKEEPING_BYTES - 128 * 256) // (2 * (128 + keys) * width)
    return HopperConfig(128, keys, half_precision=True, value_size=width, pair_stages=stages, bias_stages=1)


def needs_small_tiles(t: Tensors, options: Options) -> bool:
    return options.block == 64 or (sum(head_sizes(t)) > 384 and bias_matrix(t) is not None)


def rates(t: Tensors, options: Options) -> Rates:
    """Fitted to both ways' times on about 120 shapes, none of them of the published sweep."""
    width = (used(t.q.shape[3]) + used(t.v.shape[3])) / 256
    rows = 64 if needs_small_tiles(t, options) else 128
    apart = Rates(rows, 0.19 + 2.03 * width, 0.65 * width, start=3.8)
    if takes_a_pair(t, options):
        return Rates(64, apart.keys / 2, apart.queries / 2, start=apart.start)
    ordered = not takes_any_order(t, options)
    needs = options.needs_grad
    if not (needs.q and needs.k and needs.v) or head_sizes(t) not in ((64, 64), (128, 128)) or options.block == 64:
        return apart
    if ordered and not query_sum.can_be_ordered(t, options):
        return apart
    head = head_sizes(t)[0]
    five = apart._replace(together=0.42 + 1.71 * width, block=queries_with_shares(t, options))
    return five._replace(turn=2.3, sum_bytes=12 * head) if ordered else five._replace(drift=0.11, sum_bytes=17 * head)


def queries_with_shares(t: Tensors, options: Options) -> int:
    """The number of queries in a step of the kernel that also sums dQ."""
    return 128 if head_sizes(t)[0] == 64 and not has_terms(t, options) and t.mask is None else 64


def has_terms(t: Tensors, options: Options) -> bool:
    return bool(terms_of(t, options) or t.seed is not None or options.mask_mod)


def takes_any_order(t: Tensors, options: Options) -> bool:
    """Whether dQ may be added up with atomics in any order. By default, only where the manual says so."""
    if options.deterministic is not None:
        return not options.deterministic
    seen = t.k.shape[2] // (max(sequence_count(t), 1) if t.cu_q is not None else 1)
    if options.left is not None and options.right is not None:
        seen = min(seen, 2 * (options.left + options.right))
    return head_sizes(t) == (128, 128) and seen >= ANY_ORDER_FROM


def takes_a_pair(t: Tensors, options: Options) -> bool:
    """Whether dK and dV are both wanted, and too large to share one thread's registers."""
    return options.needs_grad.k and options.needs_grad.v and sum(head_sizes(t)) > (320 if is_light(t, options) else 256)


def fitted(
    target: Target,
    t: Tensors,
    options: Options,
    config: HopperConfig,
    stage_bytes: dict[str, int],
    priority: tuple[str, ...],
) -> HopperConfig:
    """Start with one stage of each pipeline, of these sizes in bytes, and add stages by priority while they fit."""
    bias = bias_matrix(t)
    # Two programs with small tiles fill each other's gaps.
    resident = 2 if options.block == 64 and sum(head_sizes(t)) <= 256 else config.resident
    sizes = stage_bytes | {"staging": STAGING_BYTES * config.consumers}
    sizes["bias"] = 0 if bias is None else config.queries * config.keys * bias.element_size()
    counts = dict.fromkeys(stage_bytes, 1) | {"bias": int(bias is not None), "staging": 0}
    free = (target.shared_memory + RESERVED_BYTES) // resident - RESERVED_BYTES - BOOKKEEPING_BYTES
    free -= sum(sizes[name] * count for name, count in counts.items())
    for name in priority:
        if 0 < sizes[name] <= free:
            counts[name] += 1
            free -= sizes[name]
    stages: dict[str, Any] = {f"{name}_stages": counts[name] for name in stage_bytes}
    return dataclasses.replace(
        config,
        half_precision=True,
        resident=resident,
        value_size=padded(t.v.shape[3]),
        head_used=used(t.q.shape[3]),
        value_used=used(t.v.shape[3]) if t.v.shape[3] <= 128 else 256,
        bias_stages=counts["bias"],
        staging=counts["staging"],
        **stages,
    )
