"""The registered linear layer, dense or grouped and in either number format, its gradients, and FP8's quantizer."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.core.checks import allows_tf32, check_length, check_offsets, sum_type
from tilewright.core.operation import Operation, Saved
from tilewright.ops.gemm import lora, reference, reference_formats, step_gradients
from tilewright.ops.gemm.operation import family
from tilewright.ops.gemm.problem import (
    BLOCK,
    FP8,
    Linear,
    LinearBackward,
    LinearGradients,
    LinearOptions,
    QuantizerOptions,
    Unquantized,
    blocks_of,
    empty_like_weight,
    empty_preact,
    kept_input,
    recalled_input,
    width_after,
)


def _check_lengths(t: Unquantized | Linear, options: object) -> None:
    check_length("an axis of an operand", max(math.prod(t.x.shape[:-1]), *t[0].shape))


_quantizer = family.entry(reference_formats.quantize, lambda backend: backend.quantize, _check_lengths)
_forward_pass = family.entry(reference.linear, lambda backend: backend.linear, _check_lengths)
_backward_pass = family.entry(reference.linear_backward, lambda backend: backend.linear_backward)


def _quantize(t: Unquantized, options: QuantizerOptions) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """The rowwise values and scales, and then the columnwise ones if they are asked for."""
    if t.offsets is not None:
        check_offsets("offsets", t.offsets, t.x.shape[0], options.backend)
    return _quantizer(t, options)  # type: ignore[return-value]


def _quantize_fake(t: Unquantized, options: QuantizerOptions) -> tuple[Tensor | None, ...]:
    def form(rows: int, blocks: int) -> tuple[Tensor, Tensor]:
        return t.x.new_empty(rows, blocks * BLOCK, dtype=FP8), t.x.new_empty(blocks, rows, dtype=torch.float32)

    rows, columns = t.x.shape
    columnwise = form(columns, blocks_of(rows, t.offsets)) if options.columnwise else (None, None)
    return *form(rows, blocks_of(columns)), *columnwise


def _settled(t: Linear, options: LinearOptions) -> LinearOptions:
    """The operands' type follows from the tensors. PyTorch's setting for TF32 is read now, and not when compiling."""
    dtype = t.x.dtype if t.values is None else FP8
    if options.dtype != dtype:
        options = options._replace(dtype=dtype)
    return options._replace(tf32=True) if allows_tf32(dtype) else options


def _forward(t: Linear, options: LinearOptions) -> tuple[Tensor, Tensor | None]:
    if t.offsets is not None:
        check_offsets("offsets", t.offsets, t.x.shape[0], options.backend)
    return _forward_pass(t, _settled(t, options))


def _forward_fake(t: Linear, options: LinearOptions) -> tuple[Tensor, Tensor | None]:
    leading, width = t.x.shape[:-1], t.weight.shape[-2]
    out = t.x.new_empty((*leading, width_after(options.activation, width)), dtype=options.out_dtype)
    if not options.keep_preact:
        return out, None
    return out, empty_preact(t.x, math.prod(leading), width, options.activation, t.values is not None)


def _backward(b: LinearBackward, options: LinearOptions) -> LinearGradients[Tensor | None]:
    return _backward_pass(b, options._replace(tf32=True) if allows_tf32(options.dtype) else options)


def _backward_fake(b: LinearBackward, options: LinearOptions) -> LinearGradients[Tensor | None]:
    x, weight = b.inputs.x, b.inputs.weight
    bias = x.new_empty(weight.shape[:-1], dtype=sum_type(x.dtype))
    return LinearGradients(x.new_empty(x.shape), empty_like_weight(weight), bias, lora.empty_gradients(b.inputs))


def _flop(t: Linear, options: object) -> int:
    return 2 * t.x.numel() * t.weight.shape[-2]


def _save(t: Linear, options: LinearOptions, results: Any) -> Saved[Linear]:
    """Chooses what the backward pass keeps.

    In FP8 the columnwise form serves wgrad, and empty `values` mark the format.
    """
    preact = results[1] if options.keep_preact else None
    if step_gradients.need_values(options):
        return t, (preact,)
    t = lora.apart(t, options)[0][0] if options.extra_names else t
    x = kept_input(t, t.weight, fp8=t.values is not None)
    values = None if t.values is None else t.x.new_empty(0)
    return Linear(t.weight, x, None, t.offsets, values, None, t.kept_values, t.kept_scales, t.extras), (preact,)


def _gradients(
    t: Linear, options: LinearOptions, kept: Sequence[Any], grads: Sequence[Any], needs: LinearGradients[bool]
) -> LinearGradients[Tensor | None]:
    grad, of_steps = step_gradients.through_steps(linear, t, options, grads[0])
    if options.extra_names:
        t, options = lora.apart(t, options)[0]
        needs = needs._replace(extras=needs.extras[: len(t.extras or ())])
    found: LinearGradients[Tensor | None] = LinearGradients(None, None, None, (None,) * len(needs.extras))
    if not t.x.numel():
        t = t._replace(x=recalled_input(t.x, (*grad.shape[:-1], t.weight.shape[-1])))
    if needs.x or needs.weight or needs.bias or any(needs.extras):
        settings = options._replace(dtype=t.x.dtype if t.values is None else FP8, keep_preact=False, needs_grad=needs)
        found = linear_backward(LinearBackward(grad, kept[0], t), settings)
    return found._replace(extras=found.extras + of_steps) if of_steps else found


quantize = Operation("fp8_quantize", _quantize, _quantize_fake)
linear_backward = Operation(
    "linear_backward",
    _backward,
    _backward_fake,
    lambda b, options: _flop(b.inputs, options) * (options.needs_grad.x + options.needs_grad.weight),
)
# Saved programs call it by the second and third names. The last is for other operations' gradients, and has none.
linear, *_as_saved, linear_in_backward = (
    Operation(name, _forward, _forward_fake, _flop)
    for name in ("linear", "grouped_linear", "fp8_linear", "gradient_linear")
)
for _operation in (linear, *_as_saved):
    _operation.differentiate(LinearGradients, _gradients, _save)
