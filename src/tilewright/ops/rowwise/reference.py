"""Norms and rotations in plain PyTorch. They compute in a wider type, and round once."""

from torch import Tensor

from tilewright.core.checks import reference_type
from tilewright.ops.rowwise.problem import Backward, Found, Options, Tensors, empty_like, sum_dtype


def _wide(x: Tensor, t: Tensors, options: Options) -> Tensor:
    return x.to(reference_type(max(sum_dtype(t), options.out_dtype, key=lambda dtype: dtype.itemsize), x.device))


def _centred(x: Tensor, options: Options) -> Tensor:
    return x - x.mean(-1, keepdim=True) if options.centred else x


def _column_sums(x: Tensor, like: Tensor) -> Tensor:
    return x[None].flatten(0, -2).sum(0).to(like.dtype)


def _inverse_rms(x: Tensor, options: Options) -> Tensor:
    return (x.square().mean(-1, keepdim=True) + options.eps).rsqrt()


def _weighted(x: Tensor, t: Tensors, options: Options) -> Tensor:
    return x if t.weight is None else x * (options.offset + t.weight.to(x.dtype))


def _rotated(x: Tensor, t: Tensors, options: Options, backwards: bool = False) -> Tensor:
    if t.cos is None or t.sin is None:
        return x
    pairs, out = options.pairs, x.clone()
    first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    if options.interleaved:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    cos, sin = ([y, y] if y.shape[3] == pairs else [y[..., first], y[..., second]] for y in (t.cos, t.sin))
    if backwards:
        sin = [-sin[1], -sin[0]]
    out[..., first] = x[..., first] * cos[0] - x[..., second] * sin[0]
    out[..., second] = x[..., second] * cos[1] + x[..., first] * sin[1]
    return out


def _gate(gate: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """The gate's activation, and the derivative of that."""
    sigmoid = gate.sigmoid()
    slope = gate.sigmoid() * (-gate).sigmoid()
    return (gate * sigmoid, sigmoid + gate * slope) if options.gate_activation == "silu" else (sigmoid, slope)


def forward(t: Tensors, options: Options) -> tuple[Tensor, Tensor | None]:
    x, total = _wide(t.x, t, options), None
    if t.residual is not None:
        x = x + t.residual
        total = empty_like(t.x, sum_dtype(t)).copy_(x)
    if options.normalise:
        x = _centred(x, options)
        x = _weighted(x * _inverse_rms(x, options), t, options)
    if t.bias is not None:
        x = x + t.bias
    if t.gate is not None:
        x = x * _gate(t.gate.to(x.dtype), options)[0]
    return empty_like(t.x, options.out_dtype).copy_(_rotated(x, t, options)), total


def backward(b: Backward, options: Options) -> Found:
    t = b.inputs
    grad = _rotated(_wide(b.grad, t, options), t, options, backwards=True)
    weight_grad = None
    gate_grad = None
    bias_grad = _column_sums(grad, t.bias) if t.bias is not None and options.bias_grad else None
    if options.normalise:
        x = _centred(_wide(t.x, t, options), options)
        inverse = _inverse_rms(x, options)
        unit = x * inverse
        if t.gate is not None:
            activated, slope = _gate(t.gate.to(x.dtype), options)
            gate_grad = empty_like(t.x, t.gate.dtype).copy_(grad * _weighted(unit, t, options) * slope)
            grad = grad * activated
        if t.weight is not None and options.weight_grad:
            weight_grad = _column_sums(grad * unit, t.weight)
        grad = _weighted(grad, t, options)
        grad = (_centred(grad, options) - unit * (grad * unit).mean(-1, keepdim=True)) * inverse
    x_grad = empty_like(t.x, t.x.dtype).copy_(grad if t.residual is None else grad + t.residual)
    return x_grad, weight_grad, bias_grad, gate_grad
