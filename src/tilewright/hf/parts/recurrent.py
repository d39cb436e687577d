"""A hybrid model's mixers. Each gets a `forward` that is its own code, with our convolution and our recurrence."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tilewright.core import backends
from tilewright.hf import recurrences
from tilewright.hf.functions import called_by, rebound, undecorated, with_globals
from tilewright.hf.origin import Code, code_of, why_not_stock
from tilewright.hf.parts import mixer, probe
from tilewright.hf.recurrences import FORMS, Form
from tilewright.hf.source import asks_for_attention, hands_on_its_keywords
from tilewright.hf.switch import note, part_of

NAME = mixer.NAME
HELPERS = ("causal_conv1d_forward", "mamba2_scan_forward")  # These keep a cache, and call the functions in `FORMS`.
BY_TOKEN = ("apply_mask_to_padding_states",)  # This never mixes tokens.
MIXING = {"cumsum", "cumprod", "pad", "roll", "unfold"}  # Code that names one of these may mix tokens by itself.


class Recurrent:
    relies_on = "code"

    def __init__(self, code: Code) -> None:
        self.kind = code.owner
        self.left: set[str] = set()  # These of the names in its code may mix tokens, and stay as they are.
        self.exchanged: set[str] = set()
        self.forward = rebound(code.owner.forward, self._ours(code.owner.forward))
        self.left |= {name for x in code.methods.values() for name in undecorated(x).__code__.co_names} & MIXING

    def _ours(self, function: Any) -> dict[str, Callable[..., Any]]:
        found: dict[str, Callable[..., Any]] = {}
        for name, theirs in called_by(function).items():
            if name in HELPERS:
                found[name] = with_globals(undecorated(theirs), self._ours(theirs))
            elif name in FORMS and _agree(FORMS[name], undecorated(theirs)):
                found[name] = functools.partial(_call, FORMS[name].ours, theirs)
                self.exchanged.add(name)
            elif name not in BY_TOKEN:
                self.left.add(name)
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        return _shared, (self.kind,)

    def __deepcopy__(self, memo: object) -> "Recurrent":
        return self

    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(args[0] if args else kwargs.get("hidden_states"), Tensor):
            return self.without(module, "it was not given a tensor", *args, **kwargs)
        note(module, None)
        if (documents := kwargs.get(mixer.KEYWORD)) is not None and not self.left:
            try:
                with recurrences.packed_by(documents.offsets):
                    return self.forward(module, *args, **mixer.without_boundaries(kwargs))
            except _NotServed:
                pass
        return mixer.by_document(self.forward, module, args, kwargs)

    def without(self, module: Any, reason: str, /, *args: Any, **kwargs: Any) -> Any:
        note(module, reason)
        return mixer.by_document(type(module).forward, module, args, kwargs)

    def why_not(self, module: Any, /) -> str | None:
        return f"{mixer.IN_PART}{min(self.left)}" if self.left else None

    def renewed(self, module: Any, /) -> "Recurrent | str":
        return recognise(module)


class _NotServed(Exception):
    """The library's function would run, and would mix packed documents, or launch a kernel on a rehearsal's tensors."""


def _call(ours: Callable[..., Any], theirs: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    is_told_of_documents = any([isinstance(kwargs.get(name), Tensor) for name in ("seq_idx", "cu_seqlens")])
    if not is_told_of_documents and (found := ours(*args, **kwargs)) is not NotImplemented:
        return found
    if recurrences.packing.offsets is not None or backends.state.rehearsal is not None:
        raise _NotServed
    return theirs(*args, **kwargs)


def _agree(form: Form, theirs: Callable[..., Any]) -> bool:
    def tried(function: Callable[..., Any]) -> list[Tensor] | None:
        with probe.probing():
            return [x.flatten() for x in found] if form.tried and (found := form.tried(function)) else None

    return form.tried is None or probe.agree(tried(theirs), tried(form.ours))


def _shared(kind: type[Module]) -> Recurrent:
    """Returns the one part that serves all the layers which run the same code."""
    return _for_code(code_of(kind, "forward"))


_for_code = functools.lru_cache(maxsize=256)(Recurrent)


def is_candidate(module: Module) -> bool:
    if isinstance(part_of(module), Recurrent):
        return True
    has_convolution = any(isinstance(x, torch.nn.Conv1d) for x in module.children())
    forward = undecorated(type(module).forward)
    return (
        has_convolution and inspect.isfunction(forward) and any(x in FORMS or x in HELPERS for x in called_by(forward))
    )


def takes_attentions_place(model: Module) -> bool:
    """Whether the model has only such mixers, as Mamba-2 does, and word of packed documents can reach them."""
    kinds = {type(module): module for module in model.modules()}
    if any(asks_for_attention(kind) or kind.__name__.endswith("Attention") for kind in kinds):
        return False
    is_told = all(hands_on_its_keywords(kind.forward) for kind in kinds if hasattr(kind, "loss_function"))
    return is_told and any(map(is_candidate, kinds.values()))


def recognise(module: Any) -> Recurrent | str:
    if reason := why_not_stock(module):
        return reason
    part = _shared(type(module))
    return part if part.exchanged else "its functions are neither a causal convolution nor a known recurrence"
