"""What the API hands to a backend."""

from typing import Generic, NamedTuple

import torch
from torch import Tensor

from tilewright.core.extras import G

HIDDEN = -1


class Tensors(NamedTuple):
    """Whatever has a number for each token is contiguous."""

    x: Tensor  # [T, H]; or without a weight the logits themselves, as [B, S, V]
    target: Tensor  # [T]
    weight: Tensor | None = None  # [V, H]
    bias: Tensor | None = None
    scales: Tensor | None = None  # [T] in the place of the options' `scale`
    token_weights: Tensor | None = None  # [T] what a summed loss multiplies each token's by
    smoothing_weights: Tensor | None = None  # [V] the classes' weights in `Statistics.mean`; their own mean is 1


class Backward(NamedTuple):
    """Two of the `Statistics`, and the gradients of those that have one."""

    normalizer: Tensor
    entropy: Tensor | None
    log_prob_grad: Tensor | None
    lse_grad: Tensor | None
    mean_grad: Tensor | None
    entropy_grad: Tensor | None
    inputs: Tensors


class Gradients(NamedTuple, Generic[G]):
    x: G
    weight: G
    bias: G


class Options(NamedTuple):
    backend: str
    ignore_index: int = -100
    scale: float = 1.0
    softcap: float = 0.0  # 0 for none
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    with_entropy: bool = False  # Whether to return the entropy and `top1` too.
    tf32: bool = False
    needs_grad: Gradients[bool] = Gradients(False, False, False)


class Statistics(NamedTuple):
    """The statistics of each token's distribution. An ignored token has zeros, and a `top1` of -1."""

    log_prob: Tensor  # The target's log-probability.
    lse: Tensor
    mean: Tensor | None  # The mean of all the log-probabilities, for label smoothing.
    entropy: Tensor | None
    top1: Tensor | None
    normalizer: Tensor  # [2, T] the LSE in two parts that keep more digits: a shift, and the logarithm of a sum


class Distilled(NamedTuple):
    """A student's output layer, and a teacher's."""

    x: Tensor  # [T, H]
    target: Tensor  # [T] is 0 for a token that counts, and `HIDDEN` for any other.
    weight: Tensor
    bias: Tensor | None
    teacher_x: Tensor
    teacher_weight: Tensor
    teacher_bias: Tensor | None
    token_weights: Tensor | None = None  # [T] the gradient of each token's loss, if they differ


class Distilling(NamedTuple):
    backend: str
    beta: float
    scale: float
    softcap: float
    teacher_scale: float
    teacher_softcap: float
    summed: bool  # Whether the result is the sum of the tokens' losses.
    tf32: bool = False
    needs_grad: Gradients[bool] = Gradients(False, False, False)


# Each token's loss and the student's entropy, and the gradients without `scale` and times `gain`.
Divergences = tuple[Tensor, Tensor, Gradients[Tensor | None]]


def both_models(t: Distilled, options: Distilling) -> tuple[tuple[Tensors, Options], tuple[Tensors, Options]]:
    """The student, and the teacher."""
    shared = Options(options.backend, HIDDEN, tf32=options.tf32)
    student = shared._replace(scale=options.scale, softcap=options.softcap, needs_grad=options.needs_grad)
    teacher = shared._replace(scale=options.teacher_scale, softcap=options.teacher_softcap)
    return (Tensors(*t[:4]), student), (Tensors(t.teacher_x, t.target, t.teacher_weight, t.teacher_bias), teacher)


class Scaled(NamedTuple):
    values: Tensor  # contiguous
    factor: Tensor  # []
    like: Tensor  # has the result's type


class Scale(NamedTuple):
    backend: str
    scale: float


def vocabulary(t: Tensors | Distilled) -> int:
    return t.x.shape[2] if t.weight is None else t.weight.shape[0]


def as_asked(found: Statistics, options: Options) -> Statistics:
    found = found if options.label_smoothing else found._replace(mean=None)
    return found if options.with_entropy else found._replace(entropy=None, top1=None)


def token_losses(log_prob: Tensor, lse: Tensor, mean: Tensor | None, options: Options) -> Tensor:
    losses = -log_prob
    if options.label_smoothing and mean is not None:
        losses = (1 - options.label_smoothing) * losses - options.label_smoothing * mean
    return losses + options.z_loss * lse.square() if options.z_loss else losses


def gain(x: Tensor) -> float:
    """What a summed loss's gradients are multiplied by while they are worked out, lest small probabilities vanish."""
    return 4096.0 if x.dtype == torch.float16 else 1.0
