"""The registered statistics and summed loss, and their gradients."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from tilewright.core import dispatch
from tilewright.core.checks import allows_tf32, check_length, may_read, sum_type
from tilewright.core.operation import Operation, Saved
from tilewright.ops.loss import reference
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
    token_losses,
    vocabulary,
)
from tilewright.runtime.plan import Plan

Maybe = Tensor | None
T = TypeVar("T", Tensors, Distilled)


class Backend(dispatch.Backend[Any, Any], Protocol):
    def statistics(self, plan: Plan, t: Tensors, options: Options, /) -> Statistics: ...
    def backward(self, plan: Plan, b: Backward, options: Options, /) -> Gradients[Maybe]: ...
    def summed(self, plan: Plan, t: Tensors, options: Options, /) -> tuple[Statistics, Gradients[Maybe]]: ...
    def distilled(self, plan: Plan, t: Distilled, options: Distilling, /) -> Divergences: ...
    def scaled(self, plan: Plan, t: Scaled, options: Scale, /) -> Tensor: ...


def _hopper() -> Backend:
    from tilewright.ops.gemm.hopper import launch
    from tilewright.ops.loss.kernels.layer import Layer

    return Layer(launch)


def _ampere() -> Backend:
    from tilewright.ops.gemm.ampere import launch
    from tilewright.ops.loss.kernels.layer import Layer

    return Layer(launch)


def _portable() -> Backend:
    from tilewright.ops.gemm.portable import launch
    from tilewright.ops.loss.kernels.layer import Layer

    return Layer(launch)


def _check_lengths(t: Tensors | Distilled, options: object) -> None:
    check_length("the number of tokens, or a width", max(*t.x.shape, t.target.shape[0], vocabulary(t)))


family = dispatch.Family("loss", hopper=_hopper, ampere=_ampere, portable=_portable)
_statistics_pass = family.entry(reference.statistics, lambda backend: backend.statistics, _check_lengths)
_backward_pass = family.entry(reference.backward, lambda backend: backend.backward)
_summed_pass = family.entry(reference.summed, lambda backend: backend.summed, _check_lengths)
_distilling = family.entry(reference.distilled, lambda backend: backend.distilled, _check_lengths)
_scaling = family.entry(reference.scaled, lambda backend: backend.scaled)


def _dense(t: T) -> T:
    names = [name for name in ("target", "scales", "token_weights") if getattr(t, name, None) is not None]
    return t._replace(**{name: getattr(t, name).contiguous() for name in names})


def _checked(t: Tensors, options: Options) -> tuple[Tensors, Options]:
    if may_read(t.target, options.backend):
        bad = t.target[(t.target != options.ignore_index) & ((t.target < 0) | (t.target >= vocabulary(t)))]
        if len(bad):
            known = f"from 0 to {vocabulary(t) - 1}, or ignore_index ({options.ignore_index})"
            raise ValueError(f"target holds {bad[0].item()}, and each must be {known}")
    return _dense(t), options._replace(tf32=allows_tf32(t.x.dtype))


def _statistics(t: Tensors, options: Options) -> tuple[Tensor, Tensor, Maybe, Maybe, Maybe, Tensor]:
    return _statistics_pass(*_checked(t, options))[:]


def _statistics_fake(t: Tensors, options: Options) -> tuple[Maybe, ...]:
    log_prob, lse, mean, entropy = (t.x.new_empty(t.target.shape, dtype=sum_type(t.x.dtype)) for _ in range(4))
    top1 = t.target.new_empty(t.target.shape, dtype=torch.int64)
    return as_asked(Statistics(log_prob, lse, mean, entropy, top1, lse.new_empty(2, lse.shape[0])), options)[:]


def _backward(b: Backward, options: Options) -> Gradients[Maybe]:
    t = _dense(b.inputs)
    by_token = (x.contiguous() if isinstance(x, Tensor) else None for x in b[:-1])
    return _backward_pass(Backward._make((*by_token, t)), options._replace(tf32=allows_tf32(t.x.dtype)))


def _gradients_fake(t: Tensors, options: Options, x_dtype: torch.dtype) -> Gradients[Maybe]:
    dtypes = x_dtype, sum_type(t.x.dtype), sum_type(t.x.dtype)
    each = zip((t.x, t.weight, t.bias), dtypes, options.needs_grad, strict=True)
    return Gradients._make(
        x.new_empty(x.shape, dtype=to) if needed and x is not None else None for x, to, needed in each
    )


def _summed(t: Tensors, options: Options) -> tuple[Tensor, Maybe, Maybe, Maybe]:
    """The loss, and its gradients without `scale` and times `gain`."""
    found, (x_grad, weight_grad, bias_grad) = _summed_pass(*_checked(t, options))
    losses = token_losses(found.log_prob, found.lse, found.mean, options)
    return (losses if t.token_weights is None else losses * t.token_weights).sum(), x_grad, weight_grad, bias_grad


def _distilled(t: Distilled, options: Distilling) -> tuple[Tensor, Tensor, Maybe, Maybe, Maybe]:
    losses, entropy, (x_grad, weight_grad, bias_grad) = _distilling(
        _dense(t), options._replace(tf32=allows_tf32(t.x.dtype))
    )
    return losses.sum() if options.summed else losses, entropy, x_grad, weight_grad, bias_grad


def _distilled_fake(t: Distilled, options: Distilling) -> tuple[Maybe, ...]:
    wide = sum_type(t.x.dtype)
    losses, entropy = (
        t.x.new_empty(shape, dtype=wide) for shape in (() if options.summed else t.target.shape, t.target.shape)
    )
    return losses, entropy, *_gradients_fake(*both_models(t, options)[0], wide)


def _distilled_flop(t: Distilled, options: Distilling) -> int:
    return sum(_backward_flop(*model) for model in both_models(t, options))


def _scaled(t: Scaled, options: Scale) -> Tensor:
    return _scaling(t._replace(values=t.values.contiguous()), options)


def _flop(t: Tensors, products: int) -> int:
    return 0 if t.weight is None else 2 * t.x.shape[0] * t.weight.numel() * products


def _backward_flop(t: Tensors, options: Options) -> int:
    return _flop(t, 1 + options.needs_grad.x + options.needs_grad.weight)


token_statistics = Operation("token_statistics", _statistics, _statistics_fake, lambda t, options: _flop(t, 1))
token_statistics_backward = Operation(
    "token_statistics_backward",
    _backward,
    lambda b, options: _gradients_fake(b.inputs, options, b.inputs.x.dtype),
    lambda b, options: _backward_flop(b.inputs, options),
)
summed_loss = Operation(
    "summed_loss",
    _summed,
    lambda t, options: (
        t.x.new_empty((), dtype=sum_type(t.x.dtype)),
        *_gradients_fake(t, options, sum_type(t.x.dtype)),
    ),
    _backward_flop,
)
distillation = Operation("distillation", _distilled, _distilled_fake, _distilled_flop)
distillation_backward = Operation("distillation_backward", _distilled, _distilled_fake, _distilled_flop)
scaled_gradient = Operation("scaled_gradient", _scaled, lambda t, _: t.like.new_empty(t.values.shape))


def _save_statistics(t: Tensors, options: Options, results: Any) -> Saved[Tensors]:
    found = Statistics(*results)
    return t, (found.normalizer, found.entropy if options.with_entropy else None)


def _statistics_gradients(
    t: Tensors, options: Options, kept: Sequence[Any], grads: Sequence[Any], needs: Gradients[bool]
) -> Gradients[Maybe]:
    log_prob_grad, lse_grad, mean_grad, entropy_grad, _ = grads
    optional = mean_grad if options.label_smoothing else None, entropy_grad if options.with_entropy else None
    b = Backward(kept[0], kept[1], log_prob_grad, lse_grad, *optional, t)
    return token_statistics_backward(b, options._replace(needs_grad=needs))


def _summed_gradients(
    t: Tensors | Distilled,
    options: Options | Distilling,
    kept: Sequence[Any],
    grads: Sequence[Any],
    needs: Gradients[bool],
) -> Gradients[Maybe]:
    scale = Scale(options.backend, options.scale / gain(t.x))
    each = zip(kept, (t.x, t.weight, t.bias), needs, strict=True)
    return Gradients._make(
        scaled_gradient(Scaled(x, grads[0], like), scale) if needed and like is not None else None
        for x, like, needed in each
    )


def _distilled_gradients(
    t: Distilled, options: Distilling, kept: Sequence[Any], grads: Sequence[Any], needs: Gradients[bool]
) -> Gradients[Maybe]:
    """Unless the forward pass has found them, it is repeated with a weight for each token."""
    if not any(options.needs_grad):
        t = t._replace(token_weights=grads[0].where(t.target == 0, 0))
        kept = distillation_backward(t, options._replace(needs_grad=needs))[2:]
        grads = [grads[0].new_ones(())]
    return _summed_gradients(t, options, kept, grads, needs)


token_statistics.differentiate(Gradients, _statistics_gradients, _save_statistics, outputs=5)
summed_loss.differentiate(Gradients, _summed_gradients, lambda t, _, results: (t, results[1:]))
distillation.differentiate(Gradients, _distilled_gradients, lambda t, _, results: (t, results[2:]), outputs=2)
