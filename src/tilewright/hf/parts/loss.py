"""A language model's loss, and its output layer with it."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from tilewright.hf.parts import Stock, is_ordinary, linear, part_of, probe, stock_forward, switch
from tilewright.hf.parts.deferred import Logits, ask, real
from tilewright.hf.source import mentions
from tilewright.ops.loss.api import Reduction, cross_entropy, linear_cross_entropy

NAME = "loss"


@dataclass(frozen=True)
class Loss:
    """Takes the place of `model.loss_function`."""

    stock: Callable[..., Tensor]
    was_its_own: bool  # whether that was set on the model, and not its class's
    may_read_keywords: bool  # a user's function may, and the probe cannot know which

    def __call__(
        self,
        logits: Tensor | Logits,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        if isinstance(logits, Logits) and (logits.value is not None or len(logits.weight) != vocab_size):
            logits = logits.computed()
        fits = isinstance(logits, Logits) or (is_ordinary(logits) and logits.shape[-1] == vocab_size)
        if not fits or (kwargs and self.may_read_keywords):
            known = {"num_items_in_batch": num_items_in_batch, "shift_labels": shift_labels}
            return self.stock(real(logits), labels, vocab_size=vocab_size, ignore_index=ignore_index, **known, **kwargs)
        rows = logits.x if isinstance(logits, Logits) else logits
        target = F.pad(labels[..., 1:], (0, 1), value=ignore_index) if shift_labels is None else shift_labels
        target = target.reshape(rows.shape[:-1]).to(rows.device)
        reduction: Reduction = "mean" if num_items_in_batch is None else "sum"
        if isinstance(logits, Logits):
            head: dict[str, Any] = {"bias": logits.bias, "scale": logits.scale * (logits.cap or 1)}
            head |= {"softcap": logits.cap or None, "ignore_index": ignore_index}
            loss = linear_cross_entropy(rows, logits.weight, target, reduction=reduction, **head)
        else:
            loss = cross_entropy(rows, target, reduction=reduction, ignore_index=ignore_index)
        if num_items_in_batch is None:
            return loss
        return loss / (
            num_items_in_batch.to(loss.device) if torch.is_tensor(num_items_in_batch) else num_items_in_batch
        )


@dataclass(frozen=True)
class WithoutLogits:
    """The part of a whole model, for `logits=False`."""

    labels: int  # the position of that argument

    def run(self, model: Any, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        labels = args[self.labels] if len(args) > self.labels else kwargs.get("labels")
        if labels is None or not model.training:
            return stock(*args, **kwargs)
        head, fused = model.get_output_embeddings(), self._why_apart(model) is None
        if fused and part_of(head) is None:  # resizing the vocabulary makes a new layer
            switch(head, linear.Linear())
        ask(head, fused)
        try:
            returned = stock(*args, **kwargs)
        finally:
            ask(head, False)
        if isinstance(returned, tuple):
            return tuple([None if isinstance(x, Logits) else x for x in returned])
        kept = {name: real(x) for name, x in returned.items() if name != "logits"}
        return type(returned)(**kept)

    def why_not(self, model: Any, /) -> str | None:
        return self._why_apart(model) or linear.why_not_weight(model.get_output_embeddings().weight)

    def _why_apart(self, model: Any) -> str | None:
        head = model.get_output_embeddings()
        if not any([child is head for child in model.children()]):  # noqa: C419
            return "the output layer is inside another module"
        reason = linear.why_not_bare(head)
        return reason and f"the output layer {reason}"


def is_candidate(module: Module) -> bool:
    """A Transformers model with an output layer, and not one that only holds such a model."""
    if not hasattr(type(module), "loss_function") or module.get_output_embeddings() is None:  # type: ignore[operator]
        return False
    inner = any(x is not module and is_candidate(x) for x in module.modules())
    return _calls_loss_function(module) or not inner


def _calls_loss_function(model: Module) -> bool:
    return mentions(stock_forward(model), "loss_function")


def recognise(model: Any) -> Loss | str:
    if not _calls_loss_function(model):
        return "the model works out its loss itself, and not through loss_function"
    if isinstance(stock := model.loss_function, Loss):
        return stock
    is_users = not getattr(stock, "__module__", "").startswith("transformers.")
    loss, labels = Loss(stock, "_loss_function" in vars(model), is_users), torch.tensor([[1, 5, -100, 2], [0, 3, 3, 6]])
    variants: list[dict[str, Any]] = [{}, {"num_items_in_batch": 3}, {"shift_labels": labels.flip(1)}]
    variants.append({"labels": labels.clamp(min=0), "ignore_index": 3})
    for options in variants:
        logits, options = 5 * probe.random(2, 4, 7), {"labels": labels, "vocab_size": 7, **options}
        if not probe.agree(*(probe.outcome(functools.partial(x, **options), logits) for x in (stock, loss))):
            return "its loss_function is not the cross entropy of the next token"
    return loss


def install(model: Any, loss: Loss, logits: bool) -> None:
    model.loss_function = loss
    if not logits:
        switch(model, WithoutLogits(list(inspect.signature(stock_forward(model)).parameters).index("labels") - 1))


def remove(model: Any) -> None:
    if isinstance(loss := vars(model).get("_loss_function"), Loss):
        del model._loss_function
        if loss.was_its_own:
            model.loss_function = loss.stock
