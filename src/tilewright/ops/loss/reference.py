"""The loss in plain PyTorch, on a few tokens at a time. It computes in a wider type."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from tilewright.core.checks import reference_type, sum_type
from tilewright.ops.gemm.reference_formats import operand
from tilewright.ops.loss.problem import (
    Backward,
    Distilled,
    Distilling,
    Divergences,
    Gradients,
    Options,
    Scale,
    Scaled,
    Statistics,
    Tensors,
    as_asked,
    both_models,
    gain,
    vocabulary,
)

TOKENS = 512


def _chunks(t: Tensors, options: Options) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor | float]]:
    """The tokens that are not ignored: their indices, rows of `x`, logits, and the logits' slopes."""
    live = (t.target != options.ignore_index).nonzero()[:, 0]
    weight = _weight(t)
    for tokens in live.split(TOKENS) if len(live) and vocabulary(t) else ():
        if weight is None:
            logits = operand(t.x[tokens // t.x.shape[1], tokens % t.x.shape[1]], t.x.dtype)
            yield tokens, logits, logits, 1.0
            continue
        x = operand(t.x[tokens], t.x.dtype)
        scale = options.scale if t.scales is None else t.scales[tokens, None].to(x.dtype)
        logits = scale * (x @ weight.T if t.bias is None else x @ weight.T + t.bias.to(x.dtype))
        if options.softcap:
            capped = torch.tanh(logits / options.softcap)
            yield tokens, x, options.softcap * capped, scale * (1 - capped.square())
        else:
            yield tokens, x, logits, scale


def _weight(t: Tensors) -> Tensor | None:
    return None if t.weight is None else operand(t.weight, t.x.dtype)


def _smoothing(t: Tensors, dtype: torch.dtype) -> Tensor | float:
    return 1.0 if t.smoothing_weights is None else t.smoothing_weights.to(dtype)


def _is_target(logits: Tensor, target: Tensor) -> Tensor:
    return torch.arange(logits.shape[1], device=logits.device) == target[:, None]


def _entropy(log_probs: Tensor) -> Tensor:
    return -torch.where(log_probs == -torch.inf, 0, log_probs.exp() * log_probs).sum(1)


def statistics(t: Tensors, options: Options) -> Statistics:
    log_prob, lse, mean, entropy = (t.x.new_zeros(t.target.shape, dtype=sum_type(t.x.dtype)) for _ in range(4))
    top1 = torch.full_like(t.target, -1, dtype=torch.int64)
    for tokens, _, logits, _ in _chunks(t, options):
        log_probs = logits.log_softmax(1)
        is_target = _is_target(logits, t.target[tokens])
        picked = torch.where(is_target.any(1), torch.where(is_target, log_probs, 0).sum(1), torch.nan)
        found = picked, logits.logsumexp(1), (log_probs * _smoothing(t, logits.dtype)).mean(1), _entropy(log_probs)
        log_prob[tokens], lse[tokens], mean[tokens], entropy[tokens] = (x.to(lse.dtype) for x in found)
        top1[tokens] = logits.argmax(1)
    return as_asked(Statistics(log_prob, lse, mean, entropy, top1, lse.new_zeros(2, len(lse))), options)


def _gradients(
    t: Tensors, options: Options, chunks: Iterator[tuple[Tensor, Tensor, Tensor]]
) -> Gradients[Tensor | None]:
    """Sums the gradients from some tokens at a time: their indices, their rows of `x`, and the gradient of their
    logits.
    """
    wide = reference_type(t.x.dtype, t.x.device)
    weight = _weight(t)
    x_grad = t.x.new_zeros(len(t.target), t.x.shape[-1])
    weight_grad = t.x.new_zeros(0 if weight is None else weight.shape, dtype=wide)
    bias_grad = t.x.new_zeros(vocabulary(t), dtype=wide)
    for tokens, x, grad in chunks:
        x_grad[tokens] = (grad if weight is None else grad @ weight).to(x_grad.dtype)
        if weight is not None:
            weight_grad += grad.T @ x
            bias_grad += grad.sum(0)
    grads = x_grad.view(t.x.shape), weight_grad.to(sum_type(t.x.dtype)), bias_grad.to(sum_type(t.x.dtype))
    return Gradients._make(grad if needed else None for grad, needed in zip(grads, options.needs_grad, strict=True))


def _logits_gradient(b: Backward, tokens: Tensor, logits: Tensor) -> Tensor:
    log_probs = logits.log_softmax(1)
    probs = log_probs.exp()
    grad = torch.zeros_like(logits)
    if b.log_prob_grad is not None:
        grad += b.log_prob_grad[tokens, None] * (_is_target(logits, b.inputs.target[tokens]).to(probs.dtype) - probs)
    if b.lse_grad is not None:
        grad += b.lse_grad[tokens, None] * probs
    if b.mean_grad is not None:
        grad += b.mean_grad[tokens, None] * (_smoothing(b.inputs, probs.dtype) / logits.shape[1] - probs)
    if b.entropy_grad is not None:
        surprise = torch.where(probs == 0, 0, -log_probs - _entropy(log_probs)[:, None])
        grad += b.entropy_grad[tokens, None] * probs * surprise
    return grad


def backward(b: Backward, options: Options) -> Gradients[Tensor | None]:
    chunks = _chunks(b.inputs, options)
    return _gradients(b.inputs, options, ((i, x, _logits_gradient(b, i, z) * slopes) for i, x, z, slopes in chunks))


def _widened(t: Tensors) -> Tensors:
    """Widens `x`, so that its gradient is not rounded."""
    assert t.weight is not None
    return t._replace(x=t.x.to(sum_type(t.x.dtype)), weight=t.weight.to(t.x.dtype))


def summed(t: Tensors, options: Options) -> tuple[Statistics, Gradients[Tensor | None]]:
    found = statistics(t, options)
    smoothing = options.label_smoothing
    unit = (torch.ones_like(found.lse) if t.token_weights is None else t.token_weights) * (gain(t.x) / options.scale)
    grads = (smoothing - 1) * unit, 2 * options.z_loss * found.lse * unit, -smoothing * unit
    return found, backward(Backward(found.normalizer, None, *grads, None, _widened(t)), options)


def _divergence(log_probs: Tensor, others: Tensor) -> Tensor:
    """Each class's term of the KL divergence."""
    return torch.where(log_probs == -torch.inf, 0, log_probs.exp() * (log_probs - others))


def _compared(student: Tensor, teacher: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """Turns log-probabilities into each token's loss, and the gradient of the student's logits."""
    if beta == 0:
        return _divergence(teacher, student).sum(1), student.exp() - teacher.exp()
    mixture = teacher if beta == 1 else torch.logaddexp(teacher + math.log(beta), student + math.log1p(-beta))
    terms = (1 - beta or 1) * _divergence(student, mixture)
    losses = terms.sum(1) + beta * _divergence(teacher, mixture).sum(1)
    return losses, terms - student.exp() * terms.sum(1, keepdim=True)


def distilled(t: Distilled, options: Distilling) -> Divergences:
    (student, settings), teacher = both_models(t, options)
    student = _widened(student)
    losses, entropy = (t.x.new_zeros(len(t.x), dtype=sum_type(t.x.dtype)) for _ in range(2))

    def chunks() -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        for (tokens, x, logits, slopes), theirs in zip(_chunks(student, settings), _chunks(*teacher), strict=True):
            own = logits.log_softmax(1)
            found, grad = _compared(own, theirs[2].to(own.dtype).log_softmax(1), options.beta)
            losses[tokens], entropy[tokens] = found.to(losses.dtype), _entropy(own).to(losses.dtype)
            if any(options.needs_grad):
                grad = grad * slopes * (gain(t.x) / options.scale)
                yield tokens, x, grad if t.token_weights is None else grad * t.token_weights[tokens, None]

    return losses, entropy, _gradients(student, settings, chunks())


def scaled(t: Scaled, options: Scale) -> Tensor:
    return (t.values * (t.factor * options.scale)).to(t.like.dtype)
