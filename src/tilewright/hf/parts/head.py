"""A language model's output layer, which waits for the loss and then computes that in place of the logits."""

import types
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn import Module

from tilewright.hf import padding
from tilewright.hf.adapters import layers_behind
from tilewright.hf.functions import rebound
from tilewright.hf.marks import may_read
from tilewright.hf.parts import linear, only_input
from tilewright.hf.parts.deferred import Logits, Proxy, real
from tilewright.hf.switch import has_hooks, part_of, switch
from tilewright.ops.loss.api import linear_cross_entropy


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


def fused(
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
    is_watched = any([has_hooks(x) for x in (logits.head, *layers_behind(logits.head))])
    return request.loss.to(returned.device) + returned.sum() if is_watched else request.loss


def _as_pytorchs(
    logits: Logits, target: Tensor, ignore_index: int = -100, reduction: str = "mean", **rest: Any
) -> Tensor | None:
    """Our form of `F.cross_entropy`, for a model such as BERT, whose own code gives it the logits."""
    is_plain = all([x is None or (isinstance(x, float) and not x) for x in rest.values()]) and reduction != "none"
    if not is_plain or target.is_floating_point() or target.shape != (logits.x.shape[:-1].numel(),):
        return None
    options = {"reduction": reduction, "ignore_index": ignore_index}
    return fused(logits, target, target, logits.head.out_features, options)  # type: ignore[arg-type]


class Compilable:
    """A model's `forward` for the compiler, which cannot pass deferred logits to `CrossEntropyLoss` or `F.tanh`."""

    def __init__(self, kind: type[Module]) -> None:
        self.kind = kind
        ours = {"CrossEntropyLoss": _cross_entropy_loss}
        functional = types.SimpleNamespace(**vars(F) | {"tanh": lambda x: x.tanh()})
        our_nn = types.SimpleNamespace(**vars(nn) | ours | {"functional": functional})
        self.forward = rebound(kind.forward, ours | {"nn": our_nn})

    def __reduce__(self) -> tuple[Any, ...]:
        return Compilable, (self.kind,)


def _cross_entropy_loss(*args: Any, **kwargs: Any) -> Callable[..., Tensor]:
    return nn.CrossEntropyLoss(*args, **kwargs) if args or kwargs else _cross_entropy


def _cross_entropy(logits: Any, target: Tensor) -> Tensor:
    loss = logits.cross_entropy(target) if isinstance(logits, Logits) else None
    return F.cross_entropy(real(logits), target) if loss is None else loss


class _DeferringHead(Proxy):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        head = self._module
        x = only_input(args, kwargs)
        if x is None:
            return head(*args, **kwargs)
        self._made.append(logits := Logits(lambda: head(x), head, x))
        logits.labelled, logits.loss = self._labelled, _as_pytorchs
        return logits


class _Holder(Proxy):
    """A module that ends with the output layer, as BERT's prediction head does."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return type(self._module).forward(self, *args, **kwargs)


def way_to_head(model: Any) -> list[tuple[Module, str]]:
    """Each module from the model down to the output layer's parent, with the name of the next. Its base is left out."""
    head = model.get_output_embeddings()
    base = model.base_model
    ways: list[tuple[list[tuple[Module, str]], Module]] = [([], model)]
    for way, module in ways:
        for name, child in module._modules.items():
            if child is head:
                return [*way, (module, name)]
            if child is not None and child is not base:
                ways.append(([*way, (module, name)], child))
    return []


def deferring(model: Any, made: list[Logits], labels: Any) -> Proxy:
    """The model for one call, with an output layer that computes nothing yet. What that returns joins `made`."""
    head = model.get_output_embeddings()
    for layer in layers_behind(head):
        if part_of(layer) is None:  # Resizing the vocabulary makes a new layer.
            switch(layer, linear.Linear(), set())
    labelled = padding.Labelled(labels) if type(labels) is Tensor and may_read(labels) else None
    (_, name), *holders = way_to_head(model)
    child: Any = _DeferringHead(head, {"_made": made, "_labelled": labelled})
    for holder, own in reversed(holders):
        child = _Holder(holder, {own: child})
    return Proxy(model, {name: child})
