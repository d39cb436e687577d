"""`gated` and `gated_mlp`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tilewright.core import extras
from tilewright.core.backends import forced_backend
from tilewright.core.checks import FLOATS, check_shape, check_tensor, needs_gradient
from tilewright.ops.gemm import checks
from tilewright.ops.gemm.api import quantized
from tilewright.ops.gemm.lora import LoRA, as_extras, one_for_each
from tilewright.ops.gemm.problem import GATES
from tilewright.ops.mlp import operation
from tilewright.ops.mlp.problem import GateAndUp, Options, Tensors


def gated(gate: Tensor, up: Tensor, *, activation: str = "swiglu") -> Tensor:
    """`activation(gate) * up`, element by element, computed in float32 and rounded once. Autocast leaves it alone.

    Args:
        gate: Of any shape.
        up: Of the same shape and type.
        activation: "swiglu", "geglu" or "geglu_tanh", for SiLU, GELU and GELU's tanh form.
    """
    check_tensor("gate", gate, FLOATS)
    check_tensor("up", up, (gate.dtype,), gate)
    check_shape("up", up, "gate.shape", tuple(gate.shape))
    options = Options(forced_backend(), _gate_name(activation))
    if gate.ndim == 0:
        return gated(gate[None], up[None], activation=activation)[0]
    return operation.gated(GateAndUp(gate, up), options)


def gated_mlp(
    x: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    *,
    activation: str = "swiglu",
    fp8: bool = False,
    lora: Sequence[LoRA | None] | None = None,
) -> Tensor:
    """`(activation(x @ gate.T) * (x @ up.T)) @ down.T`. Only `x` and the two pre-activations are kept for backward.

    Args:
        x: `[..., H]`.
        gate: `[I, H]`. Each weight may be float32 beside a half-precision `x`, and then gets a true float32 gradient.
        up: `[I, H]`.
        down: `[H, I]`.
        activation: As in `gated`.
        fp8: As in `linear`.
        lora: An adapter or `None` for each of `gate`, `up` and `down`.
    """
    dtype = checks.operand_type("x", x, "gate", gate, master_weight=True)
    checks.operand_type("x", x, "up", up, master_weight=True)
    checks.operand_type("x", x, "down", down, master_weight=True)
    if x.ndim == 0:
        raise ValueError("x must have shape [..., H], got []")
    check_shape("gate", gate, "[I, H]", (None, x.shape[-1]))
    check_shape("up", up, "[I, H]", tuple(gate.shape))
    check_shape("down", down, "[H, I]", (x.shape[-1], gate.shape[0]))
    name = _gate_name(activation)
    adapters = {} if lora is None else as_extras(x, one_for_each(lora, gate=gate, up=up, down=down))
    keep_preact = needs_gradient(x, gate, up, down, *adapters.values())
    options = Options(forced_backend(), name, keep_preact=keep_preact, fp8=bool(fp8))
    x = x if x.dtype == dtype else x.to(dtype)
    forms: tuple[Any, ...] = quantized(x, needs_gradient(gate, up)) if fp8 else ()
    return operation.gated_mlp(*extras.attach(Tensors(x, gate, up, down, *forms), options, adapters))


def _gate_name(activation: str) -> str:
    if activation not in GATES:
        raise ValueError(f"activation must be one of {', '.join(GATES)}, got {activation!r}")
    return activation
