"""Transformers' continuous batching, `generate_batch`."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from tilewright.hf.parts.deferred import Deferred, real
from tilewright.ops.attention.api import attention_varlen
from tilewright.ops.attention.paged import attention_paged
from tilewright.ops.attention.problem import SPLIT
from tilewright.runtime.torch_compat import never_compiled

NAME = "paged|tilewright_as_flash"  # Transformers replaces or refuses any name without both of these words
HOOK = "init_continuous_batching"
SMALL_TABLE = 2**25  # bytes


class Starter:
    """Takes the place of a model's `init_continuous_batching`, so that its attention has that name meanwhile."""

    def __init__(self, model: Module, hook: RemovableHandle | None = None) -> None:
        self.model: Any = weakref.ref(model)  # The reference is weak because the model holds this object.
        self.hook = hook

    def __reduce__(self) -> tuple[Any, ...]:
        return Starter, (self.model(), self.hook)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.model()
        name = model.config._attn_implementation
        start = getattr(type(model), HOOK)
        if not str(name).startswith("tilewright"):
            return start(model, *args, **kwargs)
        self.hook = self.hook or model.register_forward_pre_hook(_watch_cache, with_kwargs=True)
        model.config._attn_implementation = NAME
        try:
            manager = start(model, *args, **kwargs)
        except BaseException:
            model.config._attn_implementation = name
            raise
        manager._original_attn_impl = name  # The manager restores this name when it stops.
        manager._create_batch_processor = functools.partial(_with_buffers_filled, weakref.proxy(manager), type(manager))
        return manager


def _with_buffers_filled(manager: Any, kind: Any) -> Any:
    """Transformers 5.17 resets its buffers on one stream and sends the first batch on another. On a busy GPU the
    reset could come second, and the first tokens would be wrong."""
    processor = kind._create_batch_processor(manager)
    if manager.model.device.type == "cuda":
        torch.cuda.synchronize(manager.model.device)
    return processor


def install(model: Module) -> None:
    if hasattr(model, HOOK):
        vars(model).setdefault(HOOK, Starter(model))


def remove(model: Module) -> None:
    if (starter := vars(model).pop(HOOK, None)) and starter.hook:
        starter.hook.remove()


class _InPlace(TorchFunctionMode):
    """A cache that has been written and is then gathered can be read where it is. A window's is gathered first."""

    def __init__(self) -> None:
        super().__init__()
        self.written: list[Tensor] = []
        self.index: Tensor | None = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.index_copy_:
            self.written.append(args[0])
        if function is torch.index_select and any([args[0] is x for x in self.written]):
            self.index = args[2]
            return args[0]
        return function(*args, **(kwargs or {}))


class Gathered(Deferred):
    """Some slots of a cache, which attention can read where they are."""

    def __init__(self, slots: Tensor, index: Tensor) -> None:
        super().__init__(lambda: slots.index_select(2, index))
        self.slots, self.index = slots, index  # `slots` is [1, H, slots, D].


@never_compiled
def _without_gathering(update: Callable[..., tuple[Tensor, ...]], *args: Any, **kwargs: Any) -> list[Any]:
    with _InPlace() as watched:
        found = update(*args, **kwargs)
    found = tuple(x.transpose(0, 1)[None] if x.ndim == 3 else x for x in found)
    return [x if watched.index is None else Gathered(x, watched.index) for x in found]


def _watch_cache(model: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """A hook, for the releases whose attention layers update the cache before they call attention."""
    cache: Any = kwargs.get("cache")
    if "read_index" in kwargs and "kwargs" in inspect.signature(type(cache).update).parameters:
        vars(cache).pop("update", None)
        if model.config._attn_implementation == NAME:
            cache.update = functools.partial(_without_gathering, type(cache).update, weakref.proxy(cache))


@never_compiled
def attend_to_cache(module: Any, query: Tensor, k: Any, v: Any, keywords: dict[str, Any], **options: Any) -> Tensor:
    """Takes `[1, H, T, D]` and returns `[1, T, H, Dv]`."""
    if (cache := keywords.get("cache")) is not None:  # Transformers 5.17 leaves the update to attention
        indices = keywords["read_index"], keywords["write_index"]
        k, v = _without_gathering(cache.update, real(k), real(v), module.layer_idx, *indices)
    window = _window(module)
    cu_k: Any
    longest: Any
    cu_k, longest = (
        x["sliding_attention" if window else "full_attention"] if isinstance(x, dict) else x
        for x in (keywords["cu_seq_lens_k"], keywords.get("max_length_k", keywords.get("max_seqlen_k")))
    )
    q = query[0].transpose(0, 1)
    cu_q = keywords["cu_seq_lens_q"]
    options |= {"causal": True, "window": (window - 1, 0) if window else None}
    if isinstance(k, Gathered) and isinstance(v, Gathered) and _fits(q, k, v, (len(cu_k) - 1) * longest):
        # This is a page table whose pages hold one key each.
        table = F.pad(k.index, (0, longest)).unfold(0, longest, 1)[cu_k[:-1]]
        count = min(k.slots.shape[2], v.slots.shape[2])  # they may be views into one pool
        pages = [x.slots.permute(2, 0, 1, 3)[:count] for x in (k, v)]
        return attention_paged(q, pages[0], pages[1], table, cu_k.diff(), cu_q, **options)[None].contiguous()
    k, v = real(k)[0].transpose(0, 1), real(v)[0].transpose(0, 1)
    return attention_varlen(q, k, v, cu_q, cu_k, **options)[None].contiguous()


def _fits(q: Tensor, k: Gathered, v: Gathered, entries: int) -> bool:
    """Whether a table of that many entries, and the split keys' partial results, are no larger than the cache."""
    each = k.index.itemsize + 4 * q.shape[1] * v.slots.shape[3] / SPLIT
    return entries * each <= max(k.slots.nbytes + v.slots.nbytes, SMALL_TABLE)


def _window(module: Any) -> int | None:
    """The layer's window, as the cache decides it. Some models tell only their mask."""
    kinds, window = getattr(module.config, "layer_types", None), getattr(module.config, "sliding_window", None)
    if kinds and kinds[module.layer_idx] not in ("full_attention", "sliding_attention"):
        raise ValueError(f"tilewright's continuous batching has no {kinds[module.layer_idx]} layers: use generate")
    return window if not kinds or kinds[module.layer_idx] == "sliding_attention" else None
