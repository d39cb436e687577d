"""TRL's SFT, DPO and GRPO trainers get each label's log-probability from a `forward` that they put on the model.

We run that same code, with our function for the output layer in the place of theirs. It returns 0 for a token without a
label, so nothing can read such a token's results.
"""

import functools
import inspect
import types
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tilewright.core.checks import is_dtensor
from tilewright.hf import names, padding, untuned
from tilewright.hf.functions import scope_of, with_globals
from tilewright.hf.origin import comes_from, function_of
from tilewright.hf.parts import body, is_ordinary, linear, probe
from tilewright.hf.switch import autocast_around, calling, put_inside
from tilewright.ops.loss.api import OutputLayer, log_probs_and_mean
from tilewright.runtime.torch_compat import never_compiled

FUNCTION = "_ChunkedLogProbFunction"
OUTPUTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
UNKNOWN = "this trainer, this release of TRL or a patch works out the loss in a way that tilewright does not know"
QUANTIZED = "the output layer's weight is quantized"


def log_probs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    final_logit_softcapping: float | None = None,
    logit_scale: float = 1.0,
    outputs: tuple[str, ...] = OUTPUTS,
    support_ids: Tensor | None = None,
    score_ids: Tensor | None = None,
    vocab_size: int | None = None,
) -> tuple[Tensor | None, ...]:
    """Our form of TRL's function, with its arguments and its results."""
    if vocab_size is not None:
        weight = weight[:vocab_size]
        bias = None if bias is None else bias[:vocab_size]

    def at(temperature: float, with_mean: bool) -> Any:
        softcap = final_logit_softcapping and final_logit_softcapping / temperature
        return log_probs_and_mean(
            OutputLayer(hidden, weight, bias, logit_scale / temperature, softcap), targets, padding.IGNORED, with_mean
        )

    found, mean = at(temperature, "mean_logits" in outputs)
    with torch.no_grad():
        squares = at(temperature / 2, False)[0].lse - 2 * found.lse if "log_sum_sq_probs" in outputs else None
        others = found.entropy, squares, None if mean is None else mean + found.lse, found.top1 == targets
    return found.log_prob, *[x if name in outputs else None for name, x in zip(OUTPUTS[1:], others, strict=True)], None


def why_not_head(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    if untuned.is_untuned(weight.device):
        return untuned.REASON
    if is_dtensor(weight):  # FSDP2 has sharded it, and it is gathered for the loss.
        return None
    if not is_ordinary(weight):
        return QUANTIZED
    return None if linear.takes(hidden, weight, bias) else "the output layer differs from its input in type"


def lasting(weight: Any) -> Any:
    """A weight that stays whole until the backward pass. ZeRO-3 empties a gathered one before that."""
    return weight.clone() if hasattr(weight, "ds_id") and torch.is_grad_enabled() else weight


def _apply(model: Module, theirs: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Any:
    """Takes the place of `theirs.apply`. TRL has gathered a sharded output layer by now."""
    has_own_vocabulary = any(x is not None for x in rest[6:8])
    reason = "it is normalised over the sampler's tokens" if has_own_vocabulary else why_not_head(hidden, weight, bias)
    if not torch.compiler.is_compiling():
        vars(model)[names.TRAINER] = reason or ""
    if reason:
        return theirs.apply(hidden, weight, bias, *rest)
    return log_probs(hidden, lasting(weight), lasting(bias), *rest)


@functools.lru_cache(maxsize=16)
def _agrees(theirs: Any, *code: Any) -> bool:
    """Whether it is TRL's own, takes what we take it to, and computes the same."""
    if not all(comes_from(x, "trl") for x in code):
        return False
    if list(inspect.signature(theirs.forward).parameters)[1:] != list(inspect.signature(log_probs).parameters):
        return False

    def results(function: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        found = function(*tensors, torch.tensor([1, 5, 0, 2, 4]), 0.7, 4, 3.0, 1.3, OUTPUTS, None, None, 6)
        return (torch.stack([x.float() for x in found[:5]]),) if len(found) == 6 else ()

    with probe.probing():
        inputs = probe.random(5, 8), probe.random(7, 8), probe.random(7)
        return probe.agree(*(probe.outcome(functools.partial(results, x), *inputs) for x in (theirs.apply, log_probs)))


def _is_known(function: Any) -> bool:
    return isinstance(function, type) and _agrees(function, function.forward, function.backward)  # type: ignore[attr-defined]


def _in_place_of(theirs: Any) -> Any:
    ours = with_globals(theirs, {})  # It lasts, since the compiler keeps its own functions among these globals.

    @never_compiled
    def is_ready(model: Any) -> bool:
        """Brings our copy's globals up to date, unless a patch has made their function unknown."""
        if not _is_known(function := theirs.__globals__.get(FUNCTION)):
            vars(model)[names.TRAINER] = UNKNOWN
            return False
        exchanged = types.SimpleNamespace(apply=functools.partial(_apply, model, function))
        ours.__globals__.update(scope_of(theirs, {FUNCTION: exchanged}))
        return True

    @functools.wraps(theirs)
    def forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("fused_lm_head") or names.TRAINER not in vars(model) or not is_ready(model):
            return theirs(model, *args, **kwargs)
        labels = kwargs.get("labels") if kwargs.get("shift_labels") is None else None
        read = functools.partial(padding.predicting, labels)
        with body.within_head(), padding.reading_only(model.base_model, read), calling(is_scoring=True):
            return ours(model, *args, **kwargs)

    return forward


def _is_theirs(function: Any) -> bool:
    return inspect.isfunction(function) and comes_from(function, "trl") and FUNCTION in function.__code__.co_names


def _is_ours(function: Any) -> bool:
    return comes_from(function, __name__)


def _exchange(model: Module, is_it: Any, other: Any) -> bool:
    """Puts `other(function)` in the place of the model's own `forward`, which Accelerate may have wrapped."""
    outermost = function_of(vars(model).get("forward"))
    if is_it(outermost):
        vars(model)["forward"] = types.MethodType(other(outermost), model)
        return True
    if (wrapper := autocast_around(outermost, is_it)) is not None:
        put_inside(wrapper, model, types.MethodType(other(wrapper.__wrapped__), model))
    return wrapper is not None


def attach(model: Any) -> None:
    def ours(theirs: Any) -> Any:
        reason = why_not_head(weight := model.get_output_embeddings().weight, weight, None)
        vars(model)[names.TRAINER] = (reason or "") if _is_known(theirs.__globals__.get(FUNCTION)) else UNKNOWN
        return _in_place_of(theirs)

    if not _exchange(model, _is_theirs, ours) and model.get_output_embeddings() is not None:
        vars(model)[names.TRAINER] = UNKNOWN


def detach(model: Module) -> None:
    if vars(model).pop(names.TRAINER, None) is not None:
        _exchange(model, _is_ours, lambda ours: ours.__wrapped__)
