"""Rehearsals: calls on tensors without memory, which find the kernels that real calls will need and order them.

A real step reaches its kernels one after another. A rehearsal reaches them all within moments, so they compile side by
side. It also orders each call's *standbys*: the few kernels that give the same bits at every length, and serve while
the fastest ones for a new length are being compiled.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tilewright.core.backends import state, why_not_here
from tilewright.runtime import contexts
from tilewright.runtime import target as targets
from tilewright.runtime.lengths import value_of
from tilewright.runtime.torch_compat import fake_tensors, tree_leaves, tree_map_only

if TYPE_CHECKING:
    from tilewright.runtime.binary import Binary

PATIENCE = 20.0  # Once its own kernels are there, a first call waits this many seconds for those of other lengths.


@dataclass
class Rehearsal:
    device: torch.device
    of_next_call: bool = True  # whether to order the fastest kernels for just these sizes
    of_other_lengths: bool = True  # whether to order the standbys
    needed: list["Binary"] = field(default_factory=list)
    later: list["Binary"] = field(default_factory=list)
    planned: dict[Any, Any] = field(default_factory=dict)  # The results of the calls so far, which are planned once.

    def go_on_to_other_lengths(self, described: object, rehearse: Callable[[], None]) -> None:
        """Unless an earlier run that needed the same kernels, and was `described` alike, left those in the cache."""
        from tilewright.runtime.binary import Group  # This imports Triton.

        self.of_next_call, self.of_other_lengths = False, True
        if not (group := Group((described, [binary.key for binary in self.needed]))).is_cached():
            rehearse()
            group.note(self.later)


class Rehearsed(BaseException):
    """Ends an operation once its kernels are ordered, before it would use their results."""

    def __init__(self, results: Any) -> None:
        self.planned = results

    @property
    def results(self) -> Any:
        """What the plan would have returned, as meta tensors."""
        return _without_memory(self.planned)


def _without_memory(x: Any) -> Any:
    if isinstance(x, tuple):
        return getattr(type(x), "_make", tuple)(map(_without_memory, x))
    if x is None or isinstance(x, str):
        return x
    shape, strides = ([value_of(n) for n in numbers] for numbers in (x.shape, x.stride()))
    return torch.empty_strided(shape, strides, dtype=x.dtype, device="meta")


def on_meta(tree: Any) -> Any:
    """Returns the tree with a meta tensor in the place of each of its tensors."""

    def like(x: Tensor) -> Tensor:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta", requires_grad=x.requires_grad)

    return tree_map_only(Tensor, like, tree)


def the_workers() -> Any:
    from tilewright.runtime import workers  # This imports Triton.

    return workers


def is_worthwhile(device: torch.device) -> bool:
    """Whether kernels are compiled for this device, and there are workers to do it."""
    target = targets.target_of(device)
    if target is None or target.interpreted or state.forced == "reference" or why_not_here("portable", device):
        return False
    return bool(the_workers().count())


@contextlib.contextmanager
def rehearsing(device: torch.device) -> Iterator[Rehearsal]:
    """Inside, operations on meta or fake tensors order their kernels for this device.

    The first real call waits for them, so that several rehearsals can precede it.
    """
    outer = state.rehearsal
    state.rehearsal = (rehearsal := Rehearsal(device))
    try:
        with torch.autograd.set_multithreading_enabled(False):  # A backward pass must find the rehearsal too.
            yield rehearsal
    finally:
        state.rehearsal = outer
    # The large ones go first, so that the workers end together.
    the_workers().order(sorted(rehearsal.later, key=lambda binary: not binary.is_large))
    state.unawaited += (rehearsal,)


def wait_for_rehearsed() -> None:
    if rehearsals := state.unawaited:
        state.unawaited = ()
        needed, later = [x for r in rehearsals for x in r.needed], [x for r in rehearsals for x in r.later]
        the_workers().wait_for(needed, later, PATIENCE, _load)


def _load(binary: "Binary") -> None:
    if (device := binary.request.target.device).type == "cuda":
        with contextlib.suppress(Exception):  # It will fail again in the call that needs it.
            contexts.on_gpu(device.index, lambda: binary.loaded, ())


def get_ready(device: torch.device) -> None:
    """Starts the compiler's server early if it will be needed, for a caller that is likely to rehearse soon."""
    if is_worthwhile(device):
        the_workers().get_ready()


def both_passes(results: Any, sources: Any) -> None:
    """Runs the backward pass of these results as far as these sources, and leaves every `.grad` alone."""
    results, sources = (
        [x for x in tree_leaves(y) if isinstance(x, Tensor) and x.requires_grad] for y in (results, sources)
    )
    if results and sources:
        torch.autograd.grad(results, sources, [torch.empty_like(x) for x in results], allow_unused=True)


def precompile(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Compile the kernels of `function(*args, **kwargs)` and of its backward pass, side by side, without running them.

    Call it once before training a model of your own, under the same autocast. Without it, the first step compiles each
    kernel when it reaches it, and so may a step with a new length. `tw.hf.enable` needs no such call.

    Args:
        function: A module or a function. It runs once, on PyTorch's fake tensors, so it cannot read values.
        args: A typical batch. Its first tensor on a GPU decides the device.
        kwargs: Likewise.
    """
    given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    if not given:
        raise ValueError("precompile needs an example of the function's input, with at least one tensor")
    if (device := next((x.device for x in given if is_worthwhile(x.device)), None)) is None:
        return
    with rehearsing(device) as rehearsal, fake_tensors() as mode:
        module = function if isinstance(function, torch.nn.Module) else None
        own = dict(module.named_parameters()) | dict(module.named_buffers()) if module is not None else {}
        own, args, kwargs = inputs = tree_map_only(Tensor, mode.from_tensor, (own, args, kwargs))
        if module is None:
            both_passes(function(*args, **kwargs), inputs)
        else:
            both_passes(torch.func.functional_call(module, own, args, kwargs), inputs)
    wait_for_rehearsed()
    the_workers().wait_for(rehearsal.needed)
