"""A language model's loss, and its output layer with it."""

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
from tilewright.hf.marks import may_read
from tilewright.hf.origin import Code, code_of, why_not_stock
from tilewright.hf.parts import body, is_ordinary, linear, only_input, probe
from tilewright.hf.parts.deferred import Deferred, Logits, Proxy, real
from tilewright.hf.source import mentions
from tilewright.hf.switch import (
    checked_once,
    has_hooks,
    has_users_hooks,
    note,
    part_of,
    stock,
    switch,
    warn,
    why_declined,
)
from tilewright.ops.loss.api import cross_entropy, linear_cross_entropy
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
        self.model, self.stock, self.code = weakref.ref(model), stock, code_of(stock)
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
        loss = _fused(logits, target, labels if shift_labels is None else None, vocab_size, options)
    if loss is None:
        if not is_ordinary(logits := real(logits)) or logits.shape[-1] != vocab_size:
            return stock(logits, labels, vocab_size, count, ignore_index, shift_labels=shift_labels, **kwargs)
        loss = cross_entropy(logits, target.reshape(logits.shape[:-1]).to(logits.device), **options)
    return loss if count is None else loss / (count.to(loss.device) if isinstance(count, Tensor) else count)


class Request:
    """Asks the output layer for its loss. Under FSDP, ZeRO-3 or offloading, its weight is whole only in its call."""

    def __init__(self, target: Tensor, rows: Tensor | None, vocab_size: int, options: dict[str, Any]) -> None:
        self.target, self.vocab_size, self.options = target, vocab_size, options
        self.rows = rows  # The tokens that have labels, if the others are to be left out.
        self.loss: Tensor | None = None

    def answer(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        """What the layer returns to its hooks. That is empty, since they may round it, but it leads to the loss in the
        autograd graph, so that they gather the weight again before the loss's backward pass."""
        if len(weight) != self.vocab_size or not linear.takes(x, weight, bias):
            return None
        target = self.target.reshape(x.shape[:-1]).to(x.device)
        if self.rows is not None:
            x, target = (y.flatten(0, target.ndim - 1).index_select(0, self.rows.to(x.device)) for y in (x, target))
        self.loss = linear_cross_entropy(x, weight, target, bias=bias, **self.options)
        return self.loss.expand(0)


def _fused(
    logits: Logits, target: Tensor, labels: Tensor | None, vocab_size: int, options: dict[str, Any]
) -> Tensor | None:
    """`None` if the layer has computed the logits after all. `target` has no label that `labels` lacks."""
    counted = logits.source.labelled
    is_counted = (
        counted and labels is not None and counted.counts(labels) and options["ignore_index"] == padding.IGNORED
    )
    rows = counted.rows(target) if is_counted else None
    head = {"scale": logits.scale * (logits.cap or 1), "softcap": logits.cap or None}
    request = Request(target, rows, vocab_size, options | head)
    returned = logits.head(logits.x, **{linear.REQUEST: request})
    if request.loss is None:
        logits.source.value = returned
        return None
    return request.loss.to(returned.device) + returned.sum() if has_hooks(logits.head) else request.loss


def _as_pytorchs(
    logits: Logits, target: Tensor, ignore_index: int = -100, reduction: str = "mean", **rest: Any
) -> Tensor | None:
    """For a model such as BERT, whose own code gives the logits to a `CrossEntropyLoss`."""
    is_plain = all([x is None or (isinstance(x, float) and not x) for x in rest.values()]) and reduction != "none"  # noqa: C419
    if not is_plain or target.is_floating_point() or target.shape != (logits.x.shape[:-1].numel(),):
        return None
    options = {"reduction": reduction, "ignore_index": ignore_index}
    return _fused(logits, target, target, logits.head.out_features, options)  # type: ignore[arg-type]


class _DeferringHead(Proxy):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        head, x = self._module, only_input(args, kwargs)
        if x is None:
            return head(*args, **kwargs)
        self._made.append(logits := Logits(lambda: head(x), head, x))
        logits.labelled, logits.loss = self._labelled, _as_pytorchs
        return logits


class _Holder(Proxy):
    """A module that ends with the output layer, as BERT's prediction head does."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return type(self._module).forward(self, *args, **kwargs)


def _way_to_head(model: Any) -> list[tuple[Module, str]]:
    """Each module from the model down to the output layer's parent, with the name of the next. Its base is left out."""
    head, base = model.get_output_embeddings(), model.base_model
    ways: list[tuple[list[tuple[Module, str]], Module]] = [([], model)]
    for way, module in ways:
        for name, child in module._modules.items():
            if child is head:
                return [*way, (module, name)]
            if child is not None and child is not base:
                ways.append(([*way, (module, name)], child))
    return []


@dataclass(frozen=True)
class WithoutLogits:
    """The part of a whole model, for `logits=False`."""

    labels: int  # The position of `labels` among the arguments of the model's `forward`.

    relies_on = "code"

    def run(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.without(model, self._why_apart(model), *args, **kwargs)

    def without(self, model: Any, reason: str | None, /, *args: Any, **kwargs: Any) -> Any:
        if not model.training:
            return stock(model, *args, **kwargs)
        labels = args[self.labels] if len(args) > self.labels else kwargs.get("labels")
        made: list[Logits] = []
        reason = "the model was called without labels" if labels is None else reason
        if not reason and len(args) <= 1:
            given = dict(zip(("input_ids",), args, strict=False)) | kwargs
            if (packed := padding.without_padding(model, given) or padding.without_marks(model, given)) is not None:
                args, kwargs, labels = (), packed, packed["labels"]
        with body.within_head(), checked_once(model):
            is_declined = why_declined(model) is not None
            returned = type(model).forward(model if reason else self._deferring(model, made, labels), *args, **kwargs)
        if not reason and (not made or any([x.value is not None for x in made])):  # noqa: C419
            reason = linear.why_not_weight(model.get_output_embeddings().weight) or "the model's own code reads them"
        if torch.is_grad_enabled():
            note(model, reason)
            if reason:
                warn(model, "logits", f"{body.NO_EFFECT}, and the logits are computed: {reason}")
        if labels is None:
            return returned
        if isinstance(returned, tuple):
            return tuple([None if isinstance(x, Deferred) else x for x in returned])
        if not isinstance(returned, dict) or is_declined:  # a user's own result stays as it is
            return returned
        return type(returned)(**{name: real(x) for name, x in returned.items() if name != "logits"})

    def _deferring(self, model: Any, made: list[Logits], labels: Any) -> Proxy:
        head = model.get_output_embeddings()
        if part_of(head) is None:  # resizing the vocabulary makes a new layer
            switch(head, linear.Linear(), set())
        labelled = padding.Labelled(labels) if type(labels) is Tensor and may_read(labels) else None
        (_, name), *holders = _way_to_head(model)
        child: Any = _DeferringHead(head, {"_made": made, "_labelled": labelled})
        for holder, own in reversed(holders):
            child = _Holder(holder, {own: child})
        return Proxy(model, {name: child})

    def why_not(self, model: Any, /) -> str | None:
        return self._why_apart(model) or linear.why_not_weight(model.get_output_embeddings().weight)

    def renewed(self, model: Any, /) -> "WithoutLogits | str":
        return why_not_stock(model) or self

    def _why_apart(self, model: Any) -> str | None:
        head, loss = model.get_output_embeddings(), model.loss_function
        if _calls_loss_function(type(model)) and (reason := loss.why_not() if isinstance(loss, Loss) else USERS_OWN):
            return reason
        way = _way_to_head(model)
        if not way or any([has_hooks(x) or _is_foreign(type(x)) for x, _ in way[1:]]):  # noqa: C419
            return "the output layer is inside a module that has hooks, or code that is not Transformers' own"
        reason = linear.why_not_plain(head) or ("has hooks" if has_users_hooks(head) else None)
        return reason and f"the output layer {reason}"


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
        logits, options = 5 * probe.random(2, 4, 7), {"labels": labels, "vocab_size": 7, **options}
        both = found, functools.partial(token_loss, found, shifts)
        return probe.agree(*(probe.outcome(functools.partial(x, **options), logits) for x in both))

    for shifts in (True, False):
        if all(agrees(shifts, options) for options in variants):
            return Loss(model, found, own, shifts)
    return "its loss_function is not the cross entropy of each token's label, or of the next one's"


def without_logits(model: Module) -> WithoutLogits:
    names = list(inspect.signature(type(model).forward).parameters)[1:]
    return WithoutLogits(names.index("labels") if "labels" in names else 2**31)


def remove(model: Any) -> None:
    if isinstance(loss := vars(model).get("_loss_function"), Loss):
        del model._loss_function
        if loss.was_its_own:
            model.loss_function = loss.stock
