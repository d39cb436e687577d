"""Chooses how the backward pass runs, from a model of its products, its waves of tiles and its traffic.

dQ is either added up by the tiles of keys, which makes five products but needs a float32 sum in memory, or left to a
kernel of its own, which makes seven. And a tile of keys either serves a whole group of query heads, or a part of one,
which gives more tiles but needs float32 parts of dK and dV.
"""

import functools
import itertools
import math
from typing import NamedTuple

from tilewright.ops.attention.kernels.planning import L2_BYTES, LAST_WAVES
from tilewright.ops.attention.problem import Options, Tensors, sequence_count
from tilewright.runtime.integers import cdiv, round_up
from tilewright.runtime.lengths import computed
from tilewright.runtime.plan import Plan

SAMPLES = 8  # The walks of this many tiles stand for all.
BYTES_PER_MICROSECOND = 2.2e4  # This is one SM's share. A100s, H100s and RTX cards are within a factor of three of it.
LAUNCH_MICROSECONDS = 2.0
CROWDING = 0.5  # what a tile loses when all that it walks comes from DRAM


class Rates(NamedTuple):
    """A backend's kernels for one call. Times are microseconds on one SM, for a tile's rows against 64 others."""

    rows: int  # A tile owns this many rows.
    keys: float  # A step's time in the kernel for dK and dV.
    queries: float  # A step's time in the kernel for dQ, which is infinite if there is none.
    together: float = math.inf  # A step's time in the kernel for all three gradients.
    start: float = 4.0  # The time that a tile takes to start and to end.
    turn: float = 0.0  # in an ordered reduction, a tile's wait at each head for the tile before it
    block: int = 64  # queries in a step of the kernel for all three
    sum_bytes: float = 0.0  # The bytes that a query's part of the sum moves. 0 means five for each channel.
    drift: float = 0.0  # the trips of a block of the sum that each visit can cost; ordered tiles cannot drift


class _Shape(NamedTuple):
    sequences: int
    key_heads: int
    group: int
    q_len: int
    k_len: int
    behind: int
    ahead: int
    channels: int  # The channels of Q and V together.


def choose(plan: Plan, t: Tensors, options: Options, rates: Rates) -> tuple[bool, int]:
    """Whether to make five products, and the parts of a group. Packed sequences count as equally long."""
    sequences = sequence_count(t)
    key_heads = t.k.shape[1]
    q_len, k_len = (x.shape[2] if t.cu_q is None else x.shape[2] // (sequences or 1) for x in t[:2])
    offset = k_len - q_len if options.q_offset is None else options.q_offset
    behind = q_len if options.left is None else options.left - offset
    ahead = k_len if options.right is None else options.right + offset
    shape = sequences, key_heads, t.q.shape[1] // key_heads, q_len, k_len, behind, ahead, t.q.shape[3] + t.v.shape[3]
    may_divide = options.needs_grad.k or options.needs_grad.v
    five, parts = computed(fastest, rates, plan.target.sms, may_divide, shape)
    possible = [five for five, time in ((False, rates.queries), (True, rates.together)) if time < math.inf]
    group = shape[2]
    divisions = [1, group] + [2] * (group > 2 and group % 2 == 0) if may_divide and plan.is_standby else [1]
    return plan.pick((bool(five), parts), list(itertools.product(possible, divisions)))


@functools.lru_cache(maxsize=4096)
def fastest(rates: Rates, sms: int, may_divide: bool, sizes: tuple[int, ...]) -> tuple[int, int]:
    shape = _Shape(*sizes)
    divisors = [n for n in range(1, shape.group + 1) if shape.group % n == 0 and (may_divide or n == 1)]
    choices = [(five, n) for five in (0, 1) for n in divisors]
    return min(choices, key=lambda choice: microseconds(rates, sms, shape, *choice))


def microseconds(rates: Rates, sms: int, shape: _Shape, five: int, parts: int) -> float:
    lanes, share = shape.sequences * shape.key_heads, shape.group // parts

    def kernel(step: float, lanes: int, own: int, other: int, behind: int, ahead: int) -> float:
        """Row `i` of the tiles' own side sees the other from `i - behind` to `i + ahead`."""
        blocks = max(cdiv(own, rates.rows), 1)
        firsts = {round(i * (blocks - 1) / (SAMPLES - 1)) * rates.rows for i in range(SAMPLES)}
        spans = [max(min(i + rates.rows + ahead, other) - max(i - behind, 0), 1) for i in firsts]
        block, start = (rates.block, rates.start + rates.turn * share) if five else (64, rates.start)
        return _makespan([round_up(span, block) / 64 * step + start for span in spans], lanes * blocks / sms)

    def stream(rows: int, bytes_each: float) -> float:
        return lanes * rows * bytes_each / (BYTES_PER_MICROSECOND * sms) + LAUNCH_MICROSECONDS

    step = (rates.together if five else rates.keys) * share
    if math.isinf(step if five else rates.queries):
        return math.inf
    total = kernel(step, lanes * parts, shape.k_len, shape.q_len, shape.ahead, shape.behind)
    if five:
        total *= _crowding(rates, sms, shape, parts)
        trips = 1 + _misses(rates, sms, shape, share)
        total += stream(shape.group * shape.q_len, trips * (rates.sum_bytes or 5 * shape.channels))
    else:
        total += kernel(rates.queries, lanes * shape.group, shape.q_len, shape.k_len, shape.behind, shape.ahead)
    return total + (stream(parts * shape.k_len, 8 * shape.channels) if parts > 1 else 0)


def _crowding(rates: Rates, sms: int, shape: _Shape, parts: int) -> float:
    """The factor by which a pass is slower for missing L2.

    To end together, the last waves of unequal tiles mix many heads, whose sums of dQ then leave L2.
    """
    if shape.ahead >= shape.k_len:
        return 1.0
    tiles = shape.sequences * shape.key_heads * parts * max(cdiv(shape.k_len, rates.rows), 1)
    walked = 4 * shape.group // parts * shape.q_len * shape.channels
    return 1 + CROWDING * min(LAST_WAVES * sms / max(tiles, 1), 1) * min(walked / L2_BYTES / 2, 1)


def _misses(rates: Rates, sms: int, shape: _Shape, share: int) -> float:
    """How often a block of dQ's sum comes back from DRAM. Unequal tiles drift apart as they go through their share of
    heads, so all of those must stay in L2."""
    if shape.ahead >= shape.k_len:
        return 0.0
    blocks = max(cdiv(shape.k_len, rates.rows), 1)
    visits = min(shape.k_len / 2, shape.behind + shape.ahead) / rates.rows
    in_flight = sms / blocks * (share - 1) * shape.q_len * 4 * shape.channels
    return rates.drift * visits * min(max(in_flight / L2_BYTES / 3 - 0.5, 0), 1)


def _makespan(tiles: list[float], waves: float) -> float:
    """Equal tiles leave part of their last wave idle. Unequal ones, longest first, fill it."""
    idle = (math.ceil(waves) - waves) * min(tiles) / max(tiles)
    return max(max(tiles), (waves + idle) * sum(tiles) / len(tiles))
