"""TRL's distillation trainer gets the models' last hidden states, and gives them to a function for the divergence."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright.core.checks import is_dtensor
from tilewright.hf import names, padding
from tilewright.hf.functions import with_globals
from tilewright.hf.origin import comes_from
from tilewright.hf.parts import body, probe
from tilewright.hf.trainers.scoring import UNKNOWN, lasting, why_not_head
from tilewright.ops.loss.api import OutputLayer, distillation_and_entropy

FUNCTION = "_chunked_divergence_loss"
ROLES = ("student", "teacher")


def divergence(
    student_hidden_states: Tensor,
    teacher_hidden_states: Tensor,
    student_lm_head_weight: Tensor,
    teacher_lm_head_weight: Tensor,
    completion_mask: Tensor,
    beta: float,
    num_items_in_batch: Any = None,
    student_lm_head_bias: Tensor | None = None,
    teacher_lm_head_bias: Tensor | None = None,
    student_logit_scale: float = 1.0,
    teacher_logit_scale: float = 1.0,
    student_final_logit_softcapping: float | None = None,
    teacher_final_logit_softcapping: float | None = None,
    temperature: float = 1.0,
    vocab_size: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Our form of TRL's function, with its arguments.

    It returns the loss, the sum of the entropies and their number.
    """
    counts = completion_mask != 0

    def layer(x: Tensor, weight: Tensor, bias: Tensor | None, scale: float, cap: float | None) -> OutputLayer:
        if vocab_size is not None:
            weight = weight[:vocab_size]
            bias = None if bias is None else bias[:vocab_size]
        return OutputLayer(x[counts], weight, bias, scale / temperature, cap and cap / temperature)

    student = student_hidden_states, student_lm_head_weight, student_lm_head_bias, student_logit_scale
    teacher = teacher_hidden_states, teacher_lm_head_weight, teacher_lm_head_bias, teacher_logit_scale
    layers = layer(*student, student_final_logit_softcapping), layer(*teacher, teacher_final_logit_softcapping)
    loss, entropy = distillation_and_entropy(*layers, None, beta, "mean" if num_items_in_batch is None else "sum")
    if num_items_in_batch is not None:
        loss = loss / torch.as_tensor(num_items_in_batch).to(loss.device)
    return loss, entropy.sum(), counts.sum()


@functools.lru_cache(maxsize=16)
def _is_known(theirs: Any) -> bool:
    if not inspect.isfunction(theirs) or not comes_from(theirs, "trl"):
        return False
    if list(inspect.signature(theirs).parameters) != list(inspect.signature(divergence).parameters):
        return False
    with probe.probing():
        teacher = (probe.random(2, 3, 4), probe.random(7, 4))
        biases = probe.random(2, 7)
        mask = torch.tensor([[1, 1, 0], [0, 1, 1]])
        inputs = (probe.random(2, 3, 8), probe.random(7, 8))

        def results(function: Any, beta: float, x: Tensor, weight: Tensor) -> Tensor:
            found = function(x, teacher[0], weight, teacher[1], mask, beta, 3, *biases, 0.8, 1.3, 4.0, 3.0, 0.7, 6)
            return torch.stack([found[0], *[x.detach() for x in found[1:]]])

        return all(
            probe.agree(*(probe.outcome(functools.partial(results, x, beta), *inputs) for x in (theirs, divergence)))
            for beta in (0.0, 0.3, 1.0)
        )


def _why_not(trainer: Any) -> str | None:
    function = type(trainer)._compute_loss
    is_stock = comes_from(function, "trl") and FUNCTION in function.__code__.co_names
    return None if is_stock and _is_known(function.__globals__.get(FUNCTION)) else UNKNOWN


def _divergence(models: list[Any], theirs: Any, *args: Any, **kwargs: Any) -> Any:
    """Takes the place of TRL's function. Like that, it gathers an output layer that FSDP2 or ZeRO-3 has sharded."""
    given = inspect.signature(divergence).bind(*args, **kwargs).arguments
    inputs = {f"{x}_lm_head_{part}": given[f"{x}_hidden_states"] for x in ROLES for part in ("weight", "bias")}
    reasons = (why_not_head(x, given[name], None) for name, x in inputs.items() if name.endswith("weight"))
    _mark(models, reason := next(filter(None, reasons), None))
    if reason:
        return theirs(*args, **kwargs)
    split = [x for x in map(given.get, inputs) if hasattr(x, "ds_id")]
    with sys.modules["trl.trainer.utils"].maybe_gather_lm_head_ctx(*split) if split else contextlib.nullcontext():
        return divergence(**given | {name: _whole(given.get(name), x.dtype) for name, x in inputs.items()})


def _whole(weight: Any, dtype: torch.dtype) -> Any:
    return weight.full_tensor().to(dtype) if is_dtensor(weight) else lasting(weight)


def _mark(models: list[Any], reason: str | None) -> None:
    for model in models:
        vars(model)[names.TRAINER] = reason or ""


def _compute_loss(models: list[Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    function = type(trainer)._compute_loss
    if names.TRAINER in vars(models[0]):  # The model may have been disabled since.
        _mark(models, reason := _why_not(trainer))
        ours = functools.partial(_divergence, models, function.__globals__.get(FUNCTION))
        function = function if reason else with_globals(function, {FUNCTION: ours})
    return function(trainer, *args, **kwargs)


def _last_hidden_state(models: list[Any], trainer: Any, model: Any, tokens: Tensor, mask: Tensor, *rest: Any) -> Any:
    """The loss reads no padding's result."""
    base = next((x.base_model for x in models if any(x is y for y in model.modules())), model)
    is_read = None if _why_not(trainer) or not comes_from(type(trainer)._get_last_hidden_state, "trl") else mask != 0
    with body.within_head(), padding.reading_only(base, lambda: is_read):
        return type(trainer)._get_last_hidden_state(trainer, model, tokens, mask, *rest)


def overrides(trainer: Any, models: list[Any]) -> dict[str, Callable[..., Any]]:
    """The functions that take the place of the trainer's methods, by name."""
    reason = _why_not(trainer) if hasattr(trainer, "_compute_loss") else UNKNOWN
    _mark(models, reason)
    ours = {"_compute_loss": _compute_loss, "_get_last_hidden_state": _last_hidden_state}
    return {} if reason else {name: functools.partial(x, models) for name, x in ours.items()}
