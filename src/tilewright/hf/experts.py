"""The function for Transformers' `ExpertsInterface`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import activations
from transformers.integrations.moe import _default_apply_gate

from tilewright.core.backends import forced_backend
from tilewright.hf.fp8 import FLAG
from tilewright.ops.moe.api import moe
from tilewright.ops.moe.gate import clamped_gate
from tilewright.ops.moe.problem import Gate, Gated

# An activation's class: its fused name, and that of the gate made from it.
FUSED: dict[type, tuple[str, str | None]] = {
    torch.nn.SiLU: ("silu", "swiglu"),
    activations.SiLUActivation: ("silu", "swiglu"),
    activations.GELUActivation: ("gelu", "geglu"),
    activations.GELUTanh: ("gelu_tanh", "geglu_tanh"),
    activations.NewGELUActivation: ("gelu_tanh", "geglu_tanh"),
    torch.nn.ReLU: ("relu", None),
    activations.ReLUSquaredActivation: ("relu2", None),
}
GPT_OSS_GATE = "transformers.models.gpt_oss.modeling_gpt_oss", "GptOssExperts._apply_gate"


def run_experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """`[T, H]` to `[T, H]`. Under expert parallelism an id of `num_experts` means "not here", and adds nothing."""
    first = "gate_up_proj" if module.has_gate else "up_proj"
    up, down = getattr(module, first), module.down_proj
    up, down = (up.mT, down.mT) if module.is_transposed else (up, down)
    options: dict[str, Any] = {"activation": _activation(module), "fp8": getattr(module, FLAG, False)}
    if module.has_bias:
        options |= {"up_bias": getattr(module, f"{first}_bias"), "down_bias": module.down_proj_bias}
    if not getattr(module, "has_post_expert_norm", False):
        return moe(hidden_states, top_k_index, top_k_weights, up, down, **options).to(hidden_states.dtype)
    # The norm comes between an expert and its weight, so each choice goes through as a token of its own.
    ids, here = top_k_index.reshape(-1, 1), top_k_index < up.shape[0]
    slots = hidden_states[:, None].expand(-1, top_k_index.shape[1], -1).flatten(0, 1)
    values = moe(slots, ids, torch.ones_like(ids, dtype=torch.float32), up, down, **options)
    values = module._apply_post_expert_norm(values, ids[:, 0].clamp(max=up.shape[0] - 1))
    out: Tensor = (values.unflatten(0, here.shape) * (top_k_weights * here)[..., None]).sum(1)
    return out.to(hidden_states.dtype)


def _activation(module: Any) -> str | Callable[[Tensor], Tensor]:
    """The name of a fused one where the module's is known to be the same, or else a function that is."""
    function = getattr(module, "act_fn", None)
    plain, gated = FUSED.get(torch.nn.SiLU if function is F.silu else type(function), (None, None))
    if not module.has_gate:
        return plain or module.act_fn
    own = None if "_apply_gate" in module.__dict__ else type(module)._apply_gate
    if (getattr(own, "__module__", None), getattr(own, "__qualname__", None)) == GPT_OSS_GATE:
        return lambda pre: clamped_gate(Gated(pre), Gate(float(module.alpha), float(module.limit), forced_backend()))
    return gated if gated and own is _default_apply_gate else module._apply_gate
