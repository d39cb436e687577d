"""Turns Transformers' rule for a mask into options of `tw.attention`, without spelling it out for every pair.

A rule is a function of index tensors `(batch, head, query, key)`, which count from the start of the whole text.
Nearly all of them let a query see one run of keys around its own position, so a search finds that run's ends. Any
other becomes a `mask_mod`, or if it cannot, a dense mask.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import masking_utils

from tilewright.core.functions.scalar import Captured
from tilewright.core.functions.tracing import traced_mask
from tilewright.hf.marks import Marks, is_vouched_for, may_read
from tilewright.ops.attention.api import Window
from tilewright.runtime.torch_compat import HigherOrderOperator, tree_leaves, without_overrides

Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

RADIX = 32  # The search tries this many places in a round, and so takes three rounds for 32,768 keys.
# What the causal, window, chunk and document rules and their intersections are made of. A union is not among them.
_STEPS = ("new_ones", "get", "to", "getitem", "sub", "abs", "floordiv", "le", "gt", "ge", "eq", "and")
KEEP_RUNS_WHOLE = (*_STEPS, *(f"__{name}__" for name in _STEPS))


class Keys(NamedTuple):
    """Which keys count, as the options of `tw.attention`."""

    causal: bool = False
    window: Window | None = None
    q_offset: int | Tensor = 0
    key_range: tuple[Tensor, Tensor] | None = None
    mask: Tensor | None = None
    mask_mod: Rule | None = None

    def is_bidirectional(self) -> bool:
        """Plainly so. A rule of the model's own may be either."""
        has_rule = self.key_range is not None or self.mask_mod is not None
        return not self.causal and not has_rule and (self.mask is None or self.mask.shape[2] == 1)

    def rows(self, first: int, count: int) -> "Keys":
        def cut(x: Tensor, axis: int) -> Tensor:
            return x if x.shape[axis] == 1 else x.narrow(axis, first, count)

        key_range = self.key_range and (cut(self.key_range[0], -1), cut(self.key_range[1], -1))
        mask = None if self.mask is None else cut(self.mask, 2)
        rule = self.mask_mod and _moved(self.mask_mod, first, 0)
        return Keys(self.causal, self.window, self.q_offset + first, key_range, mask, rule)


def _moved(rule: Rule, q_offset: int | Tensor, kv_offset: int | Tensor) -> Rule:
    return lambda b, h, i, j: rule(b, h.new_zeros(()), i + q_offset, j + kv_offset)


def _translates(rule: Rule, device: torch.device | str) -> bool:
    if torch.compiler.is_compiling():
        return False
    try:
        traced_mask(rule, Captured(torch.empty(0, device=device).device, (1, 1, 1, 1)))
    except Exception:  # the model's own code, which may do anything with what is no tensor
        return False
    return True


class Mask:
    """What the model hands to its attention layers in place of a `[B, 1, Sq, Sk]` tensor."""

    ndim = 4  # Four axes tell `generate` and the model that the mask needs no more work.

    def __init__(self, model: str, shape: tuple[int, ...], keys: Keys, real: Tensor | None, span: int | None) -> None:
        self.model, self.shape, self.keys = model, shape, keys
        self.real = real  # [B, Sk], false for padding
        self.span = span  # The length of a window or a chunk.
        self.is_chunked = False
        self.marks: Marks | None = None  # The documents' marks in the model's call, if the mask is causal.
        self.settled: Any = None  # what the first layer found out about the documents, for the others
        self.for_blocks: dict[Any, Any] = {}  # Likewise what the first block made of it.
        self.whole: tuple[Mask, int] | None = None  # the mask that this was cut from, and its first row there

    def __getitem__(self, index: Any) -> "Mask":
        """A run of its rows. Gemma 4 takes the last for the layers that share their keys."""
        if not isinstance(index, tuple) or len(index) > 4 or not all([isinstance(x, slice) for x in index]):
            self._refuse()
        spans = [range(size)[x] for size, x in zip(self.shape, (*index, *[slice(None)] * 4), strict=False)]
        if spans[2].step != 1 or any([spans[i] != range(self.shape[i]) for i in (0, 1, 3)]):
            self._refuse()
        if len(spans[2]) == self.shape[2]:
            return self
        shape = (*self.shape[:2], len(spans[2]), self.shape[3])
        part = Mask(self.model, shape, self.keys.rows(spans[2].start, shape[2]), self.real, self.span)
        part.marks = self.marks
        part.whole = (self, spans[2].start)
        return part

    def _complaint(self, use: str) -> str:
        return (
            f"the {self.model} model uses its attention mask as a tensor ({use}), which tilewright never builds: "
            "keep this model on another attn_implementation"
        )

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(self._complaint(f".{name}") if hasattr(Tensor, name) and name[0] != "_" else name)

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError(self._complaint("in an expression"))

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __invert__ = _refuse
    __and__ = __rand__ = __or__ = __ror__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse

    def __eq__(self, other: object) -> bool:
        return self._refuse() if isinstance(other, (int, float, Tensor)) else self is other

    __hash__ = object.__hash__

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(function, HigherOrderOperator):  # compiled checkpointing, which only hands it on
            with without_overrides():
                return function(*args, **kwargs or {})
        mask = next(x for x in tree_leaves((args, kwargs)) if isinstance(x, Mask))
        raise TypeError(mask._complaint(f"in {function.__name__}"))


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int | Tensor = 0,
    mask_function: Rule = masking_utils.causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = False,
    allow_is_bidirectional_skip: bool = False,
    use_vmap: bool = False,
    config: Any = None,
    device: torch.device | str = "cpu",
    **unrelated: Any,
) -> Mask:
    """Makes a `Mask` from the arguments of Transformers' `AttentionMaskInterface`."""
    if isinstance(attention_mask, Mask):  # `generate` makes it, and the model then asks again
        return attention_mask
    offset = q_offset - kv_offset  # a new tensor, if any: a static cache goes on to change its own in place
    offset = offset.reshape(()) if isinstance(offset, Tensor) else offset
    real = _real_keys(attention_mask, kv_length, kv_offset, q_length > 1 or allow_is_causal_skip)
    # Transformers allows SDPA to skip a mask only when nothing is laid over the plain window or chunks.
    is_window = local_size is not None and local_size != getattr(config, "attention_chunk_size", None)
    if mask_function is masking_utils.causal_mask_function:
        keys = Keys(causal=True)
    elif mask_function is masking_utils.bidirectional_mask_function:
        keys = Keys()
    elif local_size and is_window and allow_is_causal_skip:
        keys = Keys(causal=True, window=(local_size - 1, 0))
    elif local_size and is_window and allow_is_bidirectional_skip:
        keys = Keys(window=(local_size, local_size))
    elif q_length > 1 and not use_vmap and _keeps_runs_whole(mask_function, device):
        queries = torch.arange(q_length, device=device) + q_offset
        keys = Keys(key_range=_key_range(mask_function, batch_size, queries, kv_length, kv_offset))
    elif (
        q_length > 1
        and isinstance(offset, int)
        and _translates(moved := _moved(mask_function, q_offset, kv_offset), device)
    ):
        keys = Keys(mask_mod=moved)
    else:
        sizes = (batch_size, q_length, kv_length, q_offset, kv_offset)
        options = {"allow_is_causal_skip": False, "use_vmap": use_vmap, "device": device}
        keys = Keys(mask=masking_utils.sdpa_mask(*sizes, mask_function, **options))
        # One query does not use it, and an offset that changed would record a CUDA graph for each token.
        offset = offset if q_length > 1 else 0
    if real is not None:
        padding = real[:, None, None]
        keys = keys._replace(mask=padding if keys.mask is None else keys.mask & padding)
    model = getattr(config, "model_type", None) or type(config).__name__
    mask = Mask(model, (batch_size, 1, q_length, kv_length), keys._replace(q_offset=offset), real, local_size)
    mask.is_chunked = local_size is not None and not is_window
    return mask


def _real_keys(padding: Tensor | None, length: int, offset: int | Tensor, worth_a_read: bool) -> Tensor | None:
    """`None` if no key is padding. A static cache has more keys than the text has tokens so far."""
    if padding is None or is_vouched_for(padding):
        return None
    if padding.ndim != 2:
        raise ValueError(f"attention_mask must be [B, S] or [B, H, Sq, Sk], got {list(padding.shape)}")
    numbers = torch.arange(length, device=padding.device) + offset
    real = F.pad(padding.bool(), (0, 1))[:, numbers.clamp(max=padding.shape[1])]
    return None if worth_a_read and may_read(real) and real.all() else real


class _Steps(TorchFunctionMode):
    """Notes the names of the tensor operations that run inside it."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.append(function.__name__)
        return function(*args, **(kwargs or {}))


def _keeps_runs_whole(rule: Rule, device: torch.device | str) -> bool:
    """Watches the rule at work, because `torch.compile` cannot look into its closures."""
    zero = torch.zeros(1, dtype=torch.long, device=device)
    steps = _Steps()
    with steps:
        rule(zero, zero, zero, zero)
    return all([name in KEEP_RUNS_WHOLE for name in steps.names])


def _key_range(rule: Rule, batch: int, queries: Tensor, length: int, offset: int | Tensor) -> tuple[Tensor, Tensor]:
    """Searches outwards from each query's own key, in both directions at once."""
    device = queries.device
    batches = torch.arange(batch, device=device).view(-1, 1, 1)
    queries = queries[:, None]
    outwards = torch.arange(-1, 2, 2, device=device).view(2, 1, 1, 1)
    head = batches.new_zeros(())

    def visible(keys: Tensor) -> Tensor:
        """A key past either end counts as the last one there."""
        return rule(batches, head, queries, keys.clamp(0, length - 1) + offset).expand(keys.shape)

    # The `where` keeps Inductor from folding the clamps into an index expression, which PyTorch 2.11 gets wrong.
    own = torch.where(rule(batches, head, queries, queries), queries - offset, 0).clamp(0, length - 1)
    own = own.expand(batch, -1, 1)
    ends, step = own.expand(2, -1, -1, -1), 1
    while step * RADIX < length:
        step *= RADIX
    while step:
        stride = outwards * step
        ends = ends + stride * visible(ends + stride * torch.arange(1, RADIX, device=device)).sum(3, keepdim=True)
        step //= RADIX
    return ends[0, :, :, 0].clamp(min=0), torch.where(visible(own), ends[1] + 1, 0)[:, :, 0].clamp(max=length)
