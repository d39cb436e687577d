"""Tile shapes for the Hopper kernels, and the stages that then fit in shared memory.

The keys in a block of the forward pass follow from the head sizes and options alone. That keeps a sequence's bits
independent of its batch.
"""

import dataclasses
from dataclasses import dataclass

from torch import Tensor

from tilewright.core.arguments import without_broadcast
from tilewright.core.integers import next_power_of_two
from tilewright.core.target import Target
from tilewright.ops.attention import planning
from tilewright.ops.attention.job import Form
from tilewright.ops.attention.problem import Options, Tensors, is_plain

X = 0
THREE = 512
QK = 1024
APART = 256
NARROW = 0
TALL = True
STAGING_BYTES = 8192  # one buffer: 64 rows of 128 bytes
BOOKKEEPING_BYTES = 1024  # barriers, and the arguments that are handed to each role
ATOMIC_FROM = 1024  # keys that a query sees, from which one backward kernel with atomics beats two without


@dataclass(frozen=True)
class HopperForm(Form):
    x: int = 0
    consumers: int = 2  # warpgroups, each with 64 of the tile's own rows
    value_size: int = 0  # Dv, padded
    own_stages: int = 1  # for the tile's own rows: Q and dO, or K and V
    first_stages: int = 1  # for the walked side of the scores: K, or Q
    second_stages: int = 1  # for V, or dO
    bias_stages: int = 0  # 0 unless the bias comes through the copy engine
    staging: int = 0  # buffers for each consumer; with none, results are stored from registers


def pieces(size: int) -> tuple[int, ...]:
    """Tile sides are powers of two, so a head of 192 is multiplied in two pieces."""
    return (128, 64) if 128 < size <= 192 else (padded(size),)


def padded(size: int) -> int:
    return max(next_power_of_two(size), 64)


def bias_matrix(t: Tensors) -> Tensor | None:
    """The bias, if it varies along both queries and keys and is worth a ring."""
    if t.bias is None or t.bias.element_size() > 4 or t.q.shape[2] < 16:
        return None
    bias = without_broadcast(t.bias)
    return bias if bias.shape[2] > 1 and bias.shape[3] > 1 else None


def is_light(t: Tensors, options: Options) -> bool:
    """Whether the scores leave the registers to the largest tiles."""
    return t.bias is None and t.seed is None and t.mask is None and t.slopes is None


def forward_form(target: Target, t: Tensors, options: Options) -> HopperForm:
    head, value = sum(pieces(t.q.shape[3])), padded(t.v.shape[3])
    heavy = not is_light(t, options)
    keys = 64 if max(head, value) == 256 or (head == 192 and t.bias is not None) else 128
    consumers, stacked = 2, 1
    if t.cu_q is None and t.q.shape[2] <= 64:
        consumers, stacked = 1, planning.stacked_heads(t, 64) if bias_matrix(t) is None else 1
    elif head == value == 64 and not heavy and t.key_start is None and (t.cu_q is not None or t.q.shape[2] > THREE):
        consumers = 3  # the exponentials take as long as the products here, and a third warpgroup hides them
    form = HopperForm(64 * consumers, keys, stacked_heads=stacked, consumers=consumers)
    wishes = ["first", "second", "staging", "bias", "own", "staging", "first", "second"]
    return fitted(target, t, form, 2 * form.queries * head, 2 * keys * head, 2 * keys * value, wishes)


def queries_form(target: Target, t: Tensors, options: Options) -> HopperForm:
    head, value = sum(pieces(t.q.shape[3])), padded(t.v.shape[3])
    light = is_light(t, options) and options.softcap is None
    keys = 128 if light and max(head, value) <= 128 and t.k.shape[2] > QK else 64
    form = HopperForm(128, keys)
    if head + value > 384 and bias_matrix(t) is not None:
        form = HopperForm(64, keys, consumers=1)
    wishes = ["first", "second", "staging", "bias", "own", "staging", "first", "second"]
    return fitted(target, t, form, 2 * form.queries * (head + value), 2 * keys * head, 2 * keys * value, wishes)


def keys_form(target: Target, t: Tensors, options: Options, with_keys: bool, with_queries: bool) -> HopperForm:
    """For the kernel that sums dV, or dK, or both; `with_queries`, also dQ."""
    head, value = sum(pieces(t.q.shape[3])), padded(t.v.shape[3])
    tall = head == value == 64 and (with_queries or (is_light(t, options) and options.softcap is None))
    form = HopperForm(NARROW or (128 if tall and (TALL or with_queries) else 64), 128, by_keys=True)
    if head + value > 384 and bias_matrix(t) is not None:
        form = HopperForm(64, 64, by_keys=True, consumers=1)
    own = 2 * form.keys * (head + (value if with_keys else 0))
    first, second = form.queries * (2 * head + 12), 2 * form.queries * value
    if with_queries:  # three blocks of dS, which double as staging buffers
        wishes = ["first", "second", "bias", "first", "second"]
        return fitted(target, t, form, own + 6 * form.keys * form.queries, first, second, wishes)
    wishes = ["first", "second", "staging", "bias", "own", "staging", "first", "second"]
    return fitted(target, t, form, own, first, second, wishes)


def sums_queries_atomically(t: Tensors, options: Options) -> bool:
    """One kernel does five products where two do seven, but must clear, add into and convert a float32 dQ."""
    head, value = sum(pieces(t.q.shape[3])), padded(t.v.shape[3])
    if options.deterministic or not all(options.wanted[:3]) or head != value or head > 128:
        return False
    if (
        not (is_plain(t, options) or t.sinks is not None)
        or not is_light(t._replace(mask=None), options)
        or options.softcap
    ):
        return False
    sequences = max(planning.sequence_count(t), 1) if t.cu_q is not None else 1
    seen = t.k.shape[2] // sequences
    if options.left is not None and options.right is not None:
        seen = min(seen, 2 * (options.left + options.right))
    return seen >= ATOMIC_FROM


def sums_keys_apart(t: Tensors, options: Options) -> bool:
    """Whether dK and dV are too large to share one thread's registers."""
    widths = sum(pieces(t.q.shape[3])) + padded(t.v.shape[3])
    return widths > (APART if is_light(t, options) and options.softcap is None else 256)


def fitted(
    target: Target, t: Tensors, form: HopperForm, own: int, first: int, second: int, wishes: list[str]
) -> HopperForm:
    """Start with one stage of each ring, of these sizes in bytes, and grant each wish for one more while it fits."""
    bias = bias_matrix(t)
    sizes = {"own": own, "first": first, "second": second, "staging": STAGING_BYTES * form.consumers}
    sizes["bias"] = 0 if bias is None else form.queries * form.keys * bias.element_size()
    counts = {"own": 1, "first": 1, "second": 1, "bias": int(bias is not None), "staging": 0}
    free = target.shared_memory - BOOKKEEPING_BYTES - sum(sizes[name] * count for name, count in counts.items())
    for name in wishes:
        if 0 < sizes[name] <= free:
            counts[name] += 1
            free -= sizes[name]
    staging = counts.pop("staging")
    stages = {f"{name}_stages": count for name, count in counts.items()}
    return dataclasses.replace(
        form, value_size=padded(t.v.shape[3]), half_precision=True, x=X, staging=staging, **stages
    )  # type: ignore[arg-type]
