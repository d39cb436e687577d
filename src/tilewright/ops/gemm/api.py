"""`matmul`, `linear`, and their grouped forms, which have one weight for each group of rows."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from tilewright.core import extras
from tilewright.core.backends import forced_backend
from tilewright.core.checks import (
    FLOATS,
    INDICES,
    check_shape,
    check_tensor,
    integer,
    is_dtensor,
    needs_gradient,
    sum_type,
)
from tilewright.core.sharded import Argument, on_shards
from tilewright.ops.gemm import checks, grouped_operation, linear_operation, operation
from tilewright.ops.gemm.lora import LoRA, as_extras
from tilewright.ops.gemm.problem import (
    GATES,
    Grouped,
    Linear,
    LinearOptions,
    Options,
    QuantizerOptions,
    Tensors,
    Unquantized,
    as_one_axis,
    product_shape,
    width_after,
)


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    accumulate: bool = False,
    split_k: int | None = None,
) -> Tensor:
    """`activation(a @ b + bias)`, summed in float32 (float64 for float64) and rounded once.

    Args:
        a: `[..., M, K]`. Batch axes broadcast, and a transposed view costs no copy.
        b: `[..., K, N]`.
        bias: `[N]`, of any float type.
        activation: "relu", "leaky_relu", "sigmoid", "silu", "gelu", "gelu_tanh" or "relu2"; or "swiglu", "geglu" or
            "geglu_tanh", which multiply the activation of the first half of the columns by the second half.
        out_dtype: The result's type, by default the operands'.
        out: Where to write the result, which then has its type. Not differentiable.
        accumulate: Add to `out` instead of overwriting it.
        split_k: The number of parts to cut K into, which are added in a fixed order. `None` decides by shape.
    """
    if is_dtensor(a) or is_dtensor(b):
        if out is not None:
            raise ValueError("out cannot be used with DTensors")
        options = {"activation": activation, "out_dtype": out_dtype, "accumulate": accumulate, "split_k": split_k}
        return _on_shards(functools.partial(matmul, **options), activation, False, a=a, b=b, bias=bias)  # type: ignore[arg-type]
    dtype = checks.operand_type("a", a, "b", b, master_weight=False)
    if a.ndim < 2 or b.ndim < 2 or a.shape[-1] != b.shape[-2]:
        raise ValueError(f"a must be [..., M, K] and b [..., K, N], got {list(a.shape)} and {list(b.shape)}")
    if a.ndim > 2 and b.ndim > 2:
        product_shape(a, b)
    if split_k is not None and (split_k := integer("split_k", split_k)) < 1:
        raise ValueError(f"split_k must be None or a positive integer, got {split_k!r}")
    checks.check_out_dtype(out_dtype, out)
    if bias is not None:
        _check_bias(bias, a, b.shape[-1])
    name = checks.activation_name(activation, b.shape[-1])
    settings = Options(dtype, out_dtype or dtype, forced_backend(), split_k or 0, False, name, False, accumulate)
    if out is None:
        if accumulate:
            raise ValueError("accumulate=True needs out, the tensor to add to")
        return _product(Tensors(a, b, bias), settings)
    checks.check_out(out, (*product_shape(a, b)[:-1], width_after(name, b.shape[-1])), (a, b, bias))
    if accumulate and name:
        raise ValueError(f"accumulate=True cannot be combined with an activation, got {name!r}")
    operation.matmul_into(Tensors(a, b, bias, out), settings)
    return out


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    fp8: bool = False,
    lora: LoRA | None = None,
) -> Tensor:
    """`activation(x @ weight.T + bias) + residual` for `x [..., K]` and `weight [N, K]`.

    `matmul` lists the activations.
    A row's result does not depend on the other rows. A float32 `weight` may meet a half-precision `x`: it is rounded
    inside the operation, and its gradient arrives in true float32. `residual` has the result's shape and any float
    type, and is added before the one rounding. With `fp8`, the three products multiply block-scaled E4M3 values.
    `lora` adds a low-rank adapter's term within the same GEMM.
    """
    if is_dtensor(x) or is_dtensor(weight):
        if lora is not None:
            raise ValueError("lora cannot be used with DTensors")
        return _on_shards(
            functools.partial(linear, activation=activation, fp8=fp8),
            activation,
            True,
            x=x,
            weight=weight,
            bias=bias,
            residual=residual,
        )
    dtype = checks.operand_type("x", x, "weight", weight, master_weight=True)
    shape = weight.shape
    if x.ndim < 1 or len(shape) != 2 or x.shape[-1] != shape[1]:
        raise ValueError(f"x must be [..., K] and weight [N, K], got {list(x.shape)} and {list(shape)}")
    if bias is not None:
        _check_bias(bias, x, shape[0])
    name = checks.activation_name(activation, shape[0])
    if residual is not None:
        check_tensor("residual", residual, FLOATS, x)
        check_shape("residual", residual, "[..., N]", (*x.shape[:-1], width_after(name, shape[0])))
    adapter = {} if lora is None else as_extras(x, {"weight": (lora, weight)})
    return layer(Linear(weight, x, bias), dtype, dtype, name, quantized if fp8 else None, adapter, residual=residual)


def grouped_linear(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    fp8: bool = False,
    lora: LoRA | None = None,
) -> Tensor:
    """`linear` with `weight[e]` and `bias[e]` for the rows `offsets[e]:offsets[e + 1]` of `x`.

    Args:
        x: `[T, K]`. Rows past the last offset give 0 and get a zero gradient.
        weight: `[E, N, K]`. It may be float32 beside a half-precision `x`, and then gets a true float32 gradient.
        offsets: `[E + 1]` integers that start at 0 and never decrease. They stay on the device.
        bias: `[E, N]`, of any float type.
        activation: As in `matmul`.
        out_dtype: The result's type, by default the operands'.
        fp8: As in `linear`. No block of scales crosses from one group into the next.
        lora: An adapter for each group, with `a [E, r, K]` and `b [E, N, r]`.
    """
    dtype = checks.operand_type("x", x, "weight", weight, master_weight=True)
    check_shape("x", x, "[T, K]", (None, None))
    check_shape("weight", weight, "[E, N, K]", (None, None, x.shape[1]))
    check_tensor("offsets", offsets, INDICES, x)
    check_shape("offsets", offsets, "[E + 1]", (weight.shape[0] + 1,))
    if bias is not None:
        check_tensor("bias", bias, FLOATS, x)
        check_shape("bias", bias, "[E, N]", (weight.shape[0], weight.shape[1]))
    checks.check_out_dtype(out_dtype)
    name = checks.activation_name(activation, weight.shape[1])
    quantize = functools.partial(quantized, offsets=offsets) if fp8 else None
    adapter = {} if lora is None else as_extras(x, {"weight": (lora, weight)})
    return layer(Linear(weight, x, bias, offsets), dtype, out_dtype or dtype, name, quantize, adapter)


def grouped_weight_grad(
    x: Tensor,
    grad_output: Tensor,
    offsets: Tensor,
    *,
    out: Tensor | None = None,
    accumulate: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Each group's `grad_output.T @ x`, as float32 `[E, N, K]` (float64 for float64). An empty group gives 0.

    Args:
        x: `[T, K]`.
        grad_output: `[T, N]`.
        offsets: As in `grouped_linear`.
        out: Where to write the result, which then has its type. Not differentiable.
        accumulate: Add to `out` instead of overwriting it.
        out_dtype: Another type for the result.
    """
    dtype = _check_pair(x, grad_output, offsets)
    checks.check_out_dtype(out_dtype, out)
    if out is None:
        if accumulate:
            raise ValueError("accumulate=True needs out, the tensor to add to")
        t = Grouped(x.to(dtype), offsets, grad_output.to(dtype))
        return grouped_operation.grouped_weight_grad(t, Options(dtype, out_dtype or sum_type(dtype), forced_backend()))
    checks.check_out(out, (offsets.shape[0] - 1, grad_output.shape[1], x.shape[1]), (x, grad_output))
    options = Options(dtype, backend=forced_backend(), accumulate=accumulate)
    grouped_operation.grouped_weight_grad_into(Grouped(x, offsets, grad_output, out), options)
    return out


def _check_pair(x: Tensor, grad_output: Tensor, offsets: Tensor) -> torch.dtype:
    dtype = checks.operand_type("x", x, "grad_output", grad_output, master_weight=False)
    check_shape("x", x, "[T, K]", (None, None))
    check_shape("grad_output", grad_output, "[T, N]", (x.shape[0], None))
    check_tensor("offsets", offsets, INDICES, x)
    if offsets.ndim != 1 or offsets.shape[0] == 0:
        raise ValueError(f"offsets must have shape [E + 1], got {list(offsets.shape)}")
    return dtype


def _check_bias(bias: Tensor, beside: Tensor, n: int) -> None:
    check_tensor("bias", bias, FLOATS, beside)
    check_shape("bias", bias, "[N]", (n,))


def _product(t: Tensors, options: Options) -> Tensor:
    if t.a.dtype != options.dtype:  # This is done outside the operation, so that the smaller copy is the one it keeps.
        t = t._replace(a=t.a.to(options.dtype))
    if t.b.ndim == 2 and not t.a.is_contiguous():  # So is a copy that one tall product needs.
        t = t._replace(a=as_one_axis(t.a))
    if not options.activation:
        return operation.matmul(t, options)
    return operation.activated_matmul(t, options._replace(keep_preact=needs_gradient(t.a, t.b, t.bias)))


def quantized(x: Tensor, for_weight_grad: bool, offsets: Tensor | None = None) -> tuple[Tensor | None, ...]:
    """The four tensors that an FP8 layer takes beside `x`. Layers with the same input can share them."""
    checks.check_fp8(x.device)
    options = QuantizerOptions(forced_backend(), (False, for_weight_grad))
    forms = linear_operation.quantize(Unquantized(checks.as_rows(x.detach()), offsets), options)
    return tuple(forms) if for_weight_grad else (forms[0], forms[1], None, None)


def layer(
    t: Linear,
    dtype: torch.dtype,
    out_dtype: torch.dtype,
    activation: str = "",
    quantize: Callable[[Tensor, bool], tuple[Tensor | None, ...]] | None = None,
    adapter: dict[str, Tensor | float | None] | None = None,
    **steps: Tensor | float | None,
) -> Tensor:
    """Runs a linear layer on arguments that have been checked.

    It is in FP8 if there is a function like `quantized` for `x`.

    Each of the `steps` after the activation is named after its file in `epilogues/steps`.
    """
    if (quantize is None or adapter) and (t.x.dtype != dtype or not t.x.is_contiguous()):
        t = t._replace(x=as_one_axis(t.x.to(dtype)))  # As in `_product`, the copy is then what is kept.
    if quantize is not None:
        t = Linear(t.weight, t.x, t.bias, t.offsets, *quantize(t.x, needs_gradient(t.weight)))  # type: ignore[arg-type]
    keep_preact = bool(activation) and needs_gradient(t.x, t.weight, t.bias, *(adapter or {}).values())
    options = LinearOptions(dtype, out_dtype, forced_backend(), activation, keep_preact)
    return linear_operation.linear(*extras.attach(t, options, adapter | steps if adapter else steps))


def _on_shards(
    function: Callable[..., Tensor], activation: str | None, transposed: bool, **tensors: Tensor | None
) -> Tensor:
    """The two factors come first. An activation needs whole sums, and a gate both halves of the columns."""
    (left_name, a), (right_name, b), *others = tensors.items()
    if not isinstance(a, Tensor) or not isinstance(b, Tensor) or a.ndim < 2 - transposed or b.ndim < 2:
        raise ValueError(f"{left_name} and {right_name} must be matrices")
    k, n = None if activation else "k", None if activation in GATES else "n"
    *leading, width = (*a.shape[:-1], b.shape[0]) if transposed else product_shape(a, b)
    rows = [f"axis {i}" for i in range(len(leading))]
    right = Argument(b, (n, k) if transposed else (*rows[:-1], k, n))
    # The weight comes first, so that its sharding decides.
    arguments = {right_name: right, left_name: Argument(a, (*rows, k))}
    arguments |= {name: Argument(x, (*rows, n), addend=True) for name, x in others}
    return on_shards(function, arguments, [((*rows, n), (*leading, width_after(activation or "", width)))])
