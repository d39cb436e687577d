"""The recurrence token by token, in plain PyTorch. It computes in a wider type, and rounds once."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.core.checks import reference_type, sum_type
from tilewright.ops.recurrent.problem import NORM_EPS, Backward, Gradients, Options, Tensors, state_shape

STRETCH = 128  # The backward pass keeps a state for each stretch of this many tokens, and works out the others again.


class Tokens(NamedTuple):
    """`[B, T, H, ...]`, with keys as columns and values as rows, so that all broadcast to a state."""

    q: Tensor
    k: Tensor
    v: Tensor
    decay: Tensor
    beta: Tensor

    def at(self, token: int) -> "Tokens":
        return Tokens(*(x[:, token] for x in self))


def _inverse_norm(x: Tensor, options: Options) -> Tensor | float:
    return (x.square().sum(3, keepdim=True) + NORM_EPS).rsqrt() if options.normalize else 1.0


def _tokens(t: Tensors, options: Options) -> Tokens:
    wide = reference_type(t.v.dtype, t.v.device)
    group = t.v.shape[2] // max(t.k.shape[2], 1)
    q, k = ((x * _inverse_norm(x, options)).repeat_interleave(group, 2) for x in (t.q.to(wide), t.k.to(wide)))
    ones = t.v.new_ones((*t.v.shape[:3], 1), dtype=wide)
    decay = ones if t.log_decay is None else t.log_decay.to(wide).exp()
    beta = ones if t.beta is None else t.beta.to(wide)
    return Tokens(
        options.scale * q[..., None], k[..., None], t.v.to(wide)[..., None, :], decay[..., None], beta[..., None]
    )


def _sequences(t: Tensors) -> Iterator[tuple[slice, range]]:
    """Which states, and which tokens. The rows of a batch go together."""
    if t.offsets is None:
        yield slice(None), range(t.v.shape[1])
    for number, bounds in enumerate(itertools.pairwise([] if t.offsets is None else t.offsets.tolist())):
        yield slice(number, number + 1), range(*bounds)


def _states(given: Tensor | None, t: Tensors, like: Tensor) -> Tensor:
    states = like.new_zeros(state_shape(t))
    return states if given is None else states.copy_(given)


def _step(state: Tensor, x: Tokens, corrects: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The decayed state, what the token has to add, and the new state."""
    decayed = state * x.decay
    error = x.v - (x.k * decayed).sum(2, keepdim=True) if corrects else x.v
    return decayed, error, decayed + x.k * (x.beta * error)


def forward(t: Tensors, options: Options) -> tuple[Tensor, Tensor | None, None]:
    tokens = _tokens(t, options)
    out = t.v.new_zeros(t.v.shape)
    states = _states(t.initial_state, t, tokens.v)
    for numbers, span in _sequences(t):
        state = states[numbers]
        for token in span:
            state = _step(state, x := tokens.at(token), t.beta is not None)[2]
            out[:, token] = (x.q * state).sum(2)
        states[numbers] = state
    return out, states.to(sum_type(t.v.dtype)) if options.return_state else None, None


def _steps_backwards(
    state: Tensor, tokens: Tokens, span: range, corrects: bool
) -> Iterator[tuple[int, tuple[Tensor, Tensor, Tensor]]]:
    stretches = [span[i : i + STRETCH] for i in range(0, len(span), STRETCH)]
    starts = [state]
    for stretch in stretches[:-1]:
        for token in stretch:
            state = _step(state, tokens.at(token), corrects)[2]
        starts.append(state)
    for stretch in reversed(stretches):
        state, steps = starts.pop(), []
        for token in stretch:
            steps.append((token, step := _step(state, tokens.at(token), corrects)))
            state = step[2]
        yield from reversed(steps)


def backward(b: Backward, options: Options) -> Gradients[Tensor | None]:
    t = b.inputs
    corrects = b.inputs.beta is not None
    tokens = _tokens(t, options)
    found = Tokens(*(x.new_zeros(x.shape) for x in tokens))
    incoming = b.grad.to(tokens.v.dtype)[..., None, :]
    states, state_grads = _states(t.initial_state, t, tokens.v), _states(b.state_grad, t, tokens.v)
    is_real = t.v.new_zeros((*t.v.shape[:2], 1, 1), dtype=torch.bool)
    for numbers, span in _sequences(t):
        grad, is_real[:, span.start : span.stop] = state_grads[numbers], True
        for token, (decayed, error, state) in _steps_backwards(states[numbers], tokens, span, corrects):
            x, own = tokens.at(token), found.at(token)
            own.q.copy_((state * incoming[:, token]).sum(3, keepdim=True))
            grad = grad + x.q * incoming[:, token]
            along_key = (x.k * grad).sum(2, keepdim=True)
            own.v.copy_(x.beta * along_key)
            own.beta.copy_((along_key * error).sum(3, keepdim=True))
            own.k.copy_((grad * (x.beta * error)).sum(3, keepdim=True))
            if corrects:
                own.k.sub_((decayed * own.v).sum(3, keepdim=True))
                grad = grad - x.k * own.v
            own.decay.copy_((grad * decayed).sum_to_size(own.decay.shape))
            grad = grad * x.decay
        state_grads[numbers] = grad
    q, k = (_through_norm(grad, x, options) for grad, x in ((options.scale * found.q, t.q), (found.k, t.k)))
    grads = q.where(is_real, 0), k.where(is_real, 0), found.v[..., 0, :], found.decay[..., 0], found.beta[..., 0]
    pairs = zip(t, (*grads, state_grads), strict=False)
    return Gradients(*[None if x is None else x.new_empty(x.shape).copy_(grad) for x, grad in pairs])


def _through_norm(grad: Tensor, x: Tensor, options: Options) -> Tensor:
    """The gradient of `x`, from that of each value head's copy of the normalised `x`."""
    grad = grad[..., 0].unflatten(2, (x.shape[2], grad.shape[2] // max(x.shape[2], 1))).sum(3)
    if not options.normalize:
        return grad
    unit = x * (inverse := _inverse_norm(x.to(grad.dtype), options))
    return (grad - unit * (grad * unit).sum(3, keepdim=True)) * inverse
