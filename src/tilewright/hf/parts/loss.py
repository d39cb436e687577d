"""A language model's loss, and the part of a model that has `logits=False`."""

import functools
import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from tilewright.hf import padding
from tilewright.hf.adapters import layers_behind
from tilewright.hf.findings import checked_once
from tilewright.hf.origin import Code, code_of, why_not_stock
from tilewright.hf.parts import body, is_ordinary, linear, probe
from tilewright.hf.parts.deferred import Deferred, Logits, real
from tilewright.hf.parts.head import Compilable, deferring, fused, way_to_head
from tilewright.hf.source import mentions
from tilewright.hf.switch import (
    current_call,
    has_hooks,
    has_users_hooks,
    note,
    stock,
    warn,
    why_declined,
)
from tilewright.ops.loss.api import cross_entropy
from tilewright.runtime.torch_compat import constant_when_compiled

NAME = "loss"
USERS_OWN = "its loss_function is the user's own"
PYTORCHS = "the model gives its logits to PyTorch's CrossEntropyLoss"
KEEPING = USERS_OWN, PYTORCHS  # A model with one of these losses still takes `logits=False`.


class Loss:
    """Takes the place of `model.loss_function`."""

    # A pickle of format 1 has only `stock` and `was_its_own`.
    model: Callable[[], Any] = type(None)
    code: Code | None = None
    shifts = True  # Whether each token predicts the next one's label, and not its own.
    ran = False  # whether a training step has called it

    def __init__(self, model: Any, stock: Callable[..., Tensor], was_its_own: bool, shifts: bool = True) -> None:
        self.model = weakref.ref(model)
        self.stock = stock
        self.code = code_of(stock)
        self.was_its_own = was_its_own  # whether `stock` was set on the model, and not its class's
        self.shifts = shifts

    def __reduce__(self) -> str | tuple[Any, ...]:
        return (
            (Loss, (self.model(), self.stock, self.was_its_own, self.shifts)) if self.model() else super().__reduce__()
        )

    def current(self) -> Callable[..., Tensor]:
        """What the model would call without this. Transformers looks that up anew each time."""
        from transformers.loss.loss_utils import LOSS_MAPPING

        if self.was_its_own or self.model() is None:
            return self.stock
        return LOSS_MAPPING.get(getattr(self.model(), "loss_type", None), LOSS_MAPPING["ForCausalLM"])

    def why_not(self) -> str | None:
        code = self.code or code_of(self.stock)
        return None if self.current() is self.stock and code.stands() and not code.foreign else USERS_OWN

    def __call__(self, logits: Any, labels: Any, *args: Any, **kwargs: Any) -> Tensor:
        if self.why_not():
            return self.current()(real(logits), labels, *args, **kwargs)
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            self.ran = True
        return token_loss(self.stock, self.shifts, logits, labels, *args, **kwargs)


def token_loss(
    stock: Callable[..., Tensor],
    shifts: bool,
    logits: Any,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """Our form of Transformers' `ForCausalLMLoss` and `ForMaskedLMLoss`.

    A batch without labels has a loss of 0, however it is counted.
    """
    count = num_items_in_batch
    if count is not None:
        count = torch.where(count == 0, 1, count) if isinstance(count, Tensor) else count or 1
    if not shifts:
        target, shift_labels = labels, None
    else:
        target = F.pad(labels[..., 1:], (0, 1), value=ignore_index) if shift_labels is None else shift_labels
    options: dict[str, Any] = {"reduction": "mean" if count is None else "sum", "ignore_index": ignore_index}
    loss = None
    if isinstance(logits, Logits) and logits.source.value is None:
        loss = fused(logits, target, labels if shift_labels is None else None, vocab_size, options)
    if loss is None:
        if not is_ordinary(logits := real(logits)) or logits.shape[-1] != vocab_size:
            return stock(logits, labels, vocab_size, count, ignore_index, shift_labels=shift_labels, **kwargs)
        loss = cross_entropy(logits, target.reshape(logits.shape[:-1]).to(logits.device), **options)
    return loss if count is None else loss / (count.to(loss.device) if isinstance(count, Tensor) else count)


@dataclass(frozen=True)
class WithoutLogits:
    """The part of a whole model, for `logits=False`."""

    labels: int  # The position of `labels` among the arguments of the model's `forward`.
    in_training: bool = True  # Otherwise it acts only where an enabled trainer asks for nothing but the loss.
    compilable: Compilable | None = None  # Only a model that passes its logits to PyTorch's functions has this.

    relies_on = "code"

    def run(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.without(model, self._why_apart(model), *args, **kwargs)

    def without(self, model: Any, reason: str | None, /, *args: Any, **kwargs: Any) -> Any:
        if not (current_call.needs_only_loss or (model.training and self.in_training)):
            return stock(model, *args, **kwargs)
        labels = args[self.labels] if len(args) > self.labels else kwargs.get("labels")
        made: list[Logits] = []
        reason = "the model was called without labels" if labels is None else reason
        given = dict(zip(("input_ids",), args, strict=False)) | kwargs
        read = None
        if not reason and len(args) <= 1:
            if getattr(model.loss_function, "shifts", False) and padding.returns_only_its_loss(model, given):
                read = functools.partial(padding.predicting, labels)
            if (marked := padding.without_marks(model, given)) is not None:
                args, kwargs = (), marked
        forward = type(model).forward
        if self.compilable is not None and not reason and torch.compiler.is_compiling():
            forward = self.compilable.forward
        with body.within_head(), padding.reading_only(model.base_model, read), checked_once(model):
            is_declined = why_declined(model) is not None
            returned = forward(model if reason else deferring(model, made, labels), *args, **kwargs)
        if not reason and (not made or any([x.value is not None for x in made])):
            reason = linear.why_not_weight(model.get_output_embeddings().weight) or "the model's own code reads them"
        if torch.is_grad_enabled():
            note(model, reason)
            if reason and self.in_training:
                warn(model, "logits", f"{body.NO_EFFECT}, and the logits are computed: {reason}")
        if labels is None:
            return returned
        if isinstance(returned, tuple):
            return tuple([None if isinstance(x, Deferred) else x for x in returned])
        if not isinstance(returned, dict) or is_declined:  # a user's own result stays as it is
            return returned
        return type(returned)(**{name: real(x) for name, x in returned.items() if name != "logits"})

    def why_not(self, model: Any, /) -> str | None:
        return self._why_apart(model) or linear.why_not_weight(model.get_output_embeddings().weight)

    def renewed(self, model: Any, /) -> "WithoutLogits | str":
        return why_not_stock(model) or without_logits(model, self.in_training)

    def _why_apart(self, model: Any) -> str | None:
        head = model.get_output_embeddings()
        loss = model.loss_function
        if _calls_loss_function(type(model)) and (reason := loss.why_not() if isinstance(loss, Loss) else USERS_OWN):
            return reason
        way = way_to_head(model)
        if not way or any([has_hooks(x) or _is_foreign(type(x)) for x, _ in way[1:]]):
            return "the output layer is inside a module that has hooks, or code that is not Transformers' own"
        for layer in layers_behind(head):
            if reason := linear.why_not_plain(layer):
                return f"the output layer {reason}"
            if has_users_hooks(layer) or has_users_hooks(head):
                return "the output layer has hooks"
        return None


def is_candidate(module: Module) -> bool:
    """A Transformers model with an output layer, and not one that only holds such a model."""
    if not hasattr(type(module), "loss_function") or module.get_output_embeddings() is None:  # type: ignore[operator]
        return False
    inner = any(x is not module and is_candidate(x) for x in module.modules())
    return _calls_loss_function(type(module)) or not inner


@constant_when_compiled
def _is_foreign(kind: type[Module]) -> bool:
    return code_of(kind, "forward").foreign is not None


@constant_when_compiled
def _calls_loss_function(kind: type[Module]) -> bool:
    return _forward_mentions(kind, "loss_function")


def _forward_mentions(kind: type[Module], name: str) -> bool:
    """A user's subclass may leave the loss to the class that it derives from."""
    return any(mentions(vars(base)["forward"], name) for base in kind.__mro__ if "forward" in vars(base))


def recognise(model: Any) -> Loss | str:
    if not _calls_loss_function(type(model)):
        is_masked = any(base.__name__.endswith("ForMaskedLM") for base in type(model).__mro__)
        if is_masked and _forward_mentions(type(model), "CrossEntropyLoss"):
            return PYTORCHS
        return "the model works out its loss itself, and not through loss_function"
    found = model.loss_function
    own = found.was_its_own if isinstance(found, Loss) else "_loss_function" in vars(model)
    found = found.current() if isinstance(found, Loss) else found
    if not inspect.isfunction(found) or code_of(found).foreign:
        return USERS_OWN
    labels = torch.tensor([[1, 5, -100, 2], [0, 3, 3, 6]])
    variants: list[dict[str, Any]] = [{}, {"num_items_in_batch": 3}, {"shift_labels": labels.flip(1)}]
    variants.append({"labels": labels.clamp(min=0), "ignore_index": 3})

    def agrees(shifts: bool, options: dict[str, Any]) -> bool:
        logits = 5 * probe.random(2, 4, 7)
        options = {"labels": labels, "vocab_size": 7, **options}
        both = found, functools.partial(token_loss, found, shifts)
        return probe.agree(*(probe.outcome(functools.partial(x, **options), logits) for x in both))

    for shifts in (True, False):
        if all(agrees(shifts, options) for options in variants):
            return Loss(model, found, own, shifts)
    return "its loss_function is not the cross entropy of each token's label, or of the next one's"


def without_logits(model: Module, in_training: bool) -> WithoutLogits:
    names = list(inspect.signature(type(model).forward).parameters)[1:]
    calls_pytorch = not _calls_loss_function(type(model)) or _forward_mentions(type(model), "functional")
    compilable = Compilable(type(model)) if calls_pytorch and not why_not_stock(model) else None
    return WithoutLogits(names.index("labels") if "labels" in names else 2**31, in_training, compilable)


def remove(model: Any) -> None:
    if isinstance(loss := vars(model).get("_loss_function"), Loss):
        del model._loss_function
        if loss.was_its_own:
            model.loss_function = loss.stock
