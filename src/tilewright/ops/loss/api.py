"""`cross_entropy`, `linear_cross_entropy`, `linear_log_probs` and `linear_distillation`."""

import math
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.core.backends import forced_backend
from tilewright.core.checks import (
    FLOATS,
    INDICES,
    check_broadcast,
    check_shape,
    check_tensor,
    integer,
    needs_gradient,
    real,
    sum_type,
)
from tilewright.ops.gemm import checks
from tilewright.ops.loss import operation
from tilewright.ops.loss.problem import (
    HIDDEN,
    Distilled,
    Distilling,
    Gradients,
    Options,
    Tensors,
    token_losses,
    vocabulary,
)
from tilewright.runtime.torch_compat import is_exporting

Reduction = Literal["mean", "sum", "none"]


class LogProbs(NamedTuple):
    """The results of `linear_log_probs`.

    Each is shaped like the target. An ignored token has zeros, and a `top1` of -1.
    """

    log_prob: Tensor
    entropy: Tensor
    lse: Tensor
    top1: Tensor  # the index of the largest logit


class OutputLayer(NamedTuple):
    """An output layer with its input. `linear_cross_entropy` says what the logits are."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None = None
    scale: float | Tensor = 1.0
    softcap: float | None = None


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    reduction: Reduction = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    class_weight: Tensor | None = None,
) -> Tensor:
    """PyTorch's cross entropy plus `z_loss * lse**2`, in float32 (float64 for float64), without copying the logits.

    Args:
        logits: `[..., V]`. The classes are the last axis, where PyTorch has them second.
        target: `[...]`, int32 or int64. One outside `0..V-1` raises, or on a GPU makes the loss and gradients NaN.
        reduction: "mean", over the tokens that are not ignored, and 0 if there are none; "sum"; or "none".
        ignore_index: A token with this target has a loss of 0 and adds nothing to any gradient, even if it holds NaN.
        label_smoothing: From 0 to 1.
        z_loss: The weight of the squared LSE, which keeps the logits from drifting.
        class_weight: `[V]`, PyTorch's `weight`. It gets no gradient, and does not apply to the `z_loss`.
    """
    check_tensor("logits", logits, FLOATS)
    _check_target(target, "logits", logits)
    if logits.ndim != 3:
        logits = logits.reshape(math.prod(logits.shape[:-2]), math.prod(logits.shape[-2:-1]), logits.shape[-1])
    options = _with_terms(_options(ignore_index), reduction, label_smoothing, z_loss)
    return _loss(Tensors(logits, target.reshape(-1)), options, reduction, target, class_weight)


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    reduction: Reduction = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    class_weight: Tensor | None = None,
) -> Tensor:
    """`cross_entropy` of an output layer's logits, which are never all held at once.

    The logits are `z = scale * (x @ weight.T + bias)`, and then `softcap * tanh(z / softcap)`. A mean or a sum works
    out its gradients in the forward pass, so call it under `torch.no_grad()` when you want none.

    Args:
        x: `[..., H]`.
        weight: `[V, H]`. It may be float32 beside a half-precision `x`, and then gets a true float32 gradient.
        target: `[...]`. It and the last five arguments are `cross_entropy`'s.
        bias: `[V]`, of any float type.
        scale: A temperature `T` is `scale / T` and `softcap / T`.
        softcap: Positive.
        reduction: "mean", "sum" or "none".
        ignore_index: The target of the tokens that do not count.
        label_smoothing: From 0 to 1.
        z_loss: The weight of the squared LSE.
        class_weight: `[V]`, PyTorch's `weight`.
    """
    t, options = _head(OutputLayer(x, weight, bias, scale, softcap), target, ignore_index)
    options = _with_terms(options, reduction, label_smoothing, z_loss)
    needs_grad = _known_gradients(t, reduction)
    # Smoothing needs the cap's slope apart from the exponentials, and only their product is kept. With class weights,
    # the terms of a token's loss no longer share one factor.
    in_one_pass = not (options.softcap and options.label_smoothing) and options.scale != 0
    if not any(needs_grad) or not in_one_pass or (class_weight is not None and (label_smoothing or z_loss)):
        return _loss(t, options, reduction, target, class_weight)
    t = t if class_weight is None else t._replace(token_weights=_weights(t, options, class_weight)[1])
    total = operation.summed_loss(t, options._replace(needs_grad=needs_grad))
    return _reduced(total, t, options, reduction, t.token_weights)


def linear_log_probs(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    scale: float | Tensor = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
) -> LogProbs:
    """Each target's log-probability, and each token's entropy, LSE and likeliest index, without holding the logits.

    The arguments are `linear_cross_entropy`'s, but `scale` may also be a tensor that broadcasts to `target`, which gets
    no gradient. All results but `top1` are differentiable, and float32 (float64 for float64).
    """
    return log_probs_and_mean(OutputLayer(x, weight, bias, scale, softcap), target, ignore_index, False)[0]


def log_probs_and_mean(
    layer: OutputLayer, target: Tensor, ignore_index: int, with_mean: bool
) -> tuple[LogProbs, Tensor | None]:
    """`linear_log_probs`, and if asked for, the mean of each token's log-probabilities."""
    t, options = _head(layer._replace(scale=1.0) if isinstance(layer.scale, Tensor) else layer, target, ignore_index)
    if isinstance(scale := layer.scale, Tensor):
        check_tensor("scale", scale, FLOATS, layer.x)
        scale = scale.detach()[(None,) * (target.ndim - scale.ndim)]
        check_broadcast("scale", scale, "target.shape", tuple(target.shape))
        t = t._replace(scales=scale.to(sum_type(t.x.dtype)).expand(target.shape).reshape(-1))
    options = options._replace(with_entropy=True, label_smoothing=float(with_mean))
    log_prob, lse, mean, entropy, top1 = operation.token_statistics(t, options)
    found = LogProbs(*[y.view(target.shape) for y in (log_prob, entropy, lse, top1)])
    return found, mean.view(target.shape) if with_mean else None


def linear_distillation(
    x: Tensor,
    weight: Tensor,
    teacher_x: Tensor,
    teacher_weight: Tensor,
    *,
    mask: Tensor | None = None,
    temperature: float = 1.0,
    beta: float = 0.0,
    reduction: Reduction = "mean",
) -> Tensor:
    """The divergence of a student's distribution from a teacher's, without holding either one's logits.

    With `beta` of 0 a token's loss is KL(teacher, student), and with 1 it is KL(student, teacher). In between it is the
    generalized Jensen-Shannon divergence (https://arxiv.org/abs/2306.13649):
    `beta KL(teacher, m) + (1 - beta) KL(student, m)` for `m = beta teacher + (1 - beta) student`.

    Args:
        x: `[..., H]`.
        weight: `[V, H]`. It may be float32 beside a half-precision `x`.
        teacher_x: `[..., Ht]`. The teacher gets no gradient.
        teacher_weight: `[V, Ht]`.
        mask: `[...]`, boolean. A token that it hides has a loss of 0 and adds nothing to any gradient.
        temperature: Both models' logits are divided by it. The loss is not multiplied by its square.
        beta: From 0 to 1.
        reduction: "mean", over the tokens that `mask` keeps, and 0 if there are none; "sum"; or "none".
    """
    if not real("temperature", temperature, torch.float32) > 0:
        raise ValueError(f"temperature must be positive, got {temperature}")
    layers = (
        OutputLayer(x, weight, scale=1 / temperature),
        OutputLayer(teacher_x, teacher_weight, scale=1 / temperature),
    )
    return distillation_and_entropy(*layers, mask, beta, reduction)[0]


def distillation_and_entropy(
    student: OutputLayer, teacher: OutputLayer, mask: Tensor | None, beta: float, reduction: str
) -> tuple[Tensor, Tensor]:
    """`linear_distillation` of any two output layers, and the student's entropy for each token, without a gradient."""
    check_tensor("x", student.x, FLOATS)
    check_tensor("teacher_x", teacher.x, FLOATS, student.x)
    check_shape("teacher_x", teacher.x, "[..., Ht]", (*student.x.shape[:-1], None))
    target = torch.zeros(student.x.shape[:-1], dtype=torch.int32, device=student.x.device)
    if mask is not None:
        check_tensor("mask", mask, (torch.bool,), student.x)
        check_shape("mask", mask, "x.shape[:-1]", tuple(target.shape))
        target = target.masked_fill(~mask, HIDDEN)
    if not 0 <= real("beta", beta, torch.float32) <= 1:
        raise ValueError(f"beta must be from 0 to 1, got {beta}")
    t, own = _head(student, target, HIDDEN)
    other, theirs = _head(teacher, target, HIDDEN, "teacher_")
    check_shape("teacher_weight", teacher.weight, "[V, Ht]", (student.weight.shape[0], None))
    _check_reduction(reduction)
    heads = own.scale, own.softcap, theirs.scale, theirs.softcap
    options = Distilling(
        own.backend, float(beta), *heads, reduction != "none", needs_grad=_known_gradients(t, reduction)
    )
    frozen = other.x.detach(), teacher.weight.detach(), None if teacher.bias is None else teacher.bias.detach()
    loss, entropy = operation.distillation(Distilled(t.x, t.target, student.weight, t.bias, *frozen), options)
    loss = loss.view(target.shape) if reduction == "none" else _reduced(loss, t, own, reduction)
    return loss, entropy.detach().view(target.shape)


def _known_gradients(t: Tensors, reduction: str) -> Gradients[bool]:
    """The gradients that the forward pass can work out. An exported program may later be asked for any others."""
    if reduction == "none" or is_exporting():
        return Gradients(False, False, False)
    return Gradients(needs_gradient(t.x), needs_gradient(t.weight), needs_gradient(t.bias))


def _head(layer: OutputLayer, target: Tensor, ignored: int, prefix: str = "") -> tuple[Tensors, Options]:
    x, weight, bias, scale, softcap = layer
    dtype = checks.operand_type(f"{prefix}x", x, f"{prefix}weight", weight, master_weight=True)
    _check_target(target, "x", x)
    check_shape(f"{prefix}weight", weight, "[V, H]", (None, x.shape[-1]))
    if bias is not None:
        check_tensor("bias", bias, FLOATS, x)
        check_shape("bias", bias, "[V]", (weight.shape[0],))
    if softcap is not None and real("softcap", softcap, dtype) <= 0:
        raise ValueError(f"softcap must be positive, got {softcap}")
    options = _options(ignored)._replace(scale=real("scale", scale, dtype), softcap=float(softcap or 0))
    return Tensors(checks.as_rows(x.to(dtype)), target.reshape(-1), weight, bias), options


def _check_target(target: Tensor, name: str, rows: Tensor) -> None:
    if rows.ndim == 0:
        raise ValueError(f"{name} must have at least one axis, got a scalar")
    check_tensor("target", target, INDICES, rows)
    check_shape("target", target, f"{name}.shape[:-1]", tuple(rows.shape[:-1]))


def _options(ignore_index: int) -> Options:
    return Options(forced_backend(), integer("ignore_index", ignore_index))


def _check_reduction(reduction: str) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction must be "mean", "sum" or "none", got {reduction!r}')


def _with_terms(options: Options, reduction: str, label_smoothing: float, z_loss: float) -> Options:
    _check_reduction(reduction)
    if not 0 <= real("label_smoothing", label_smoothing, torch.float32) <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, got {label_smoothing}")
    return options._replace(label_smoothing=float(label_smoothing), z_loss=real("z_loss", z_loss, torch.float32))


def _weights(t: Tensors, options: Options, class_weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the weight of each class, and that of each token. A bad target is left for the operation to find."""
    check_tensor("class_weight", class_weight, FLOATS, t.x)
    check_shape("class_weight", class_weight, "[V]", (vocabulary(t),))
    weights = class_weight.detach().to(sum_type(t.x.dtype))
    of_tokens = F.pad(weights, (0, 1), value=1.0)[t.target.clamp(-1, vocabulary(t))]
    return weights, of_tokens.masked_fill(t.target == options.ignore_index, 0)


def _loss(t: Tensors, options: Options, reduction: str, target: Tensor, class_weight: Tensor | None) -> Tensor:
    if class_weight is None:
        log_prob, lse, mean, _, _ = operation.token_statistics(t, options)
        losses = token_losses(log_prob, lse, mean, options)
        return losses.view(target.shape) if reduction == "none" else _reduced(losses.sum(), t, options, reduction)
    of_classes, of_tokens = _weights(t, options, class_weight)
    if options.label_smoothing:
        # The kernels take weights whose mean is 1. If the weights cancel, a mean far below their rounding stands for 0.
        level = torch.where((level := of_classes.mean()) == 0, 2.0**-40 * of_classes.abs().mean(), level)
        t = t._replace(smoothing_weights=of_classes / _or_one(level))
    log_prob, lse, mean, _, _ = operation.token_statistics(t, options)
    mean = mean * level if options.label_smoothing else None
    weighted = token_losses(log_prob * of_tokens, lse, mean, options._replace(z_loss=0.0))
    drift = options.z_loss * lse.square()
    if reduction == "none":
        return (weighted + drift).view(target.shape)
    return _reduced(weighted.sum(), t, options, reduction, of_tokens) + _reduced(drift.sum(), t, options, reduction)


def _reduced(total: Tensor, t: Tensors, options: Options, reduction: str, weights: Tensor | None = None) -> Tensor:
    if reduction == "sum":
        return total
    return total / (
        (t.target != options.ignore_index).sum().clamp(min=1) if weights is None else _or_one(weights.sum())
    )


def _or_one(divisor: Tensor) -> Tensor:
    return divisor.masked_fill(divisor == 0, 1)
