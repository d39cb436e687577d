"""The function for Transformers' `ExpertsInterface`."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from transformers import activations
from transformers.integrations import moe as moe_integration

from tilewright.core.backends import forced_backend, warn_once
from tilewright.core.checks import is_dtensor
from tilewright.hf import quantized, untuned
from tilewright.hf.fp8 import FLAG
from tilewright.hf.origin import code_of, comes_from
from tilewright.hf.parts import is_ordinary
from tilewright.hf.switch import has_users_hooks, why_out_of_reach
from tilewright.ops.gemm.lora import LoRA
from tilewright.ops.moe.api import moe, moe_of_stored
from tilewright.ops.moe.gate import clamped_gate
from tilewright.ops.moe.problem import Gate, Gated, StoredExperts
from tilewright.runtime.torch_compat import constant_when_compiled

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


def run_experts(
    module: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    *,
    lora: Sequence[LoRA | None] | None = None,
) -> Tensor:
    """`[T, H]` to `[T, H]`. Under expert parallelism an id of `num_experts` means "not here", and adds nothing."""
    first = "gate_up_proj" if module.has_gate else "up_proj"
    up = getattr(module, first)
    down = module.down_proj
    if not is_ordinary(up) and (stored := _stored(module)) is not None:
        tokens = hidden_states, top_k_index, top_k_weights
        return moe_of_stored(*tokens, *stored, getattr(module, FLAG, False), lora).to(hidden_states.dtype)
    # The experts may have been quantized since `enable`.
    if not (is_ordinary(up) and is_ordinary(down)) and why_quantized(module):
        if getattr(module, FLAG, False):
            warn_once("tw.hf.enable's fp8=True has no effect on experts whose weights are quantized")
        return inspect.unwrap(type(module).forward)(module, hidden_states, top_k_index, top_k_weights)
    if lora is None and _is_left_to_pytorch(module, hidden_states.device):
        return moe_integration.grouped_mm_experts_forward(module, hidden_states, top_k_index, top_k_weights)
    up, down = (up.mT, down.mT) if module.is_transposed else (up, down)
    options: dict[str, Any] = {"activation": _activation(module), "fp8": getattr(module, FLAG, False), "lora": lora}
    if module.has_bias:
        options |= {"up_bias": getattr(module, f"{first}_bias"), "down_bias": module.down_proj_bias}
    if not getattr(module, "has_post_expert_norm", False):
        return moe(hidden_states, top_k_index, top_k_weights, up, down, **options).to(hidden_states.dtype)
    # The norm comes between an expert and its weight, so each choice goes through as a token of its own.
    ids = top_k_index.reshape(-1, 1)
    here = top_k_index < up.shape[0]
    slots = hidden_states[:, None].expand(-1, top_k_index.shape[1], -1).flatten(0, 1)
    values = moe(slots, ids, torch.ones_like(ids, dtype=torch.float32), up, down, **options)
    values = module._apply_post_expert_norm(values, ids[:, 0].clamp(max=up.shape[0] - 1))
    out: Tensor = (values.unflatten(0, here.shape) * (top_k_weights * here)[..., None]).sum(1)
    return out.to(hidden_states.dtype)


def _stored(module: Any) -> tuple[StoredExperts, str] | None:
    """The experts' weights and their activation, if they are in an FP8 form that we can decode."""
    if (found := quantized.read_experts(module)) is None:
        return None
    return (found, name) if isinstance(name := _activation(module), str) else None


def _is_left_to_pytorch(module: Any, device: torch.device) -> bool:
    return untuned.is_untuned(device) and not getattr(module, FLAG, False) and _stored(module) is None


def why_untuned(module: Any) -> str | None:
    return untuned.REASON if _is_left_to_pytorch(module, module.down_proj.device) else None


def why_quantized(module: Any) -> str | None:
    """Says so if the experts are quantized in a way that we do not decode.

    torchao's quantized tensors report a float type.
    """
    if _stored(module) is not None:
        return None
    for weight in (getattr(module, "gate_up_proj" if module.has_gate else "up_proj"), module.down_proj):
        if not is_ordinary(weight._local_tensor if is_dtensor(weight) else weight):
            kind = getattr(weight, "dtype", None) if type(weight) is torch.nn.Parameter else type(weight).__name__
            return f"the weights of {type(module).__name__} are quantized ({kind})"
    return None


def why_not(module: Any) -> str | None:
    reaches_the_interface = comes_from(type(module).forward, "transformers") and not why_out_of_reach(module)
    return why_quantized(module) if reaches_the_interface else "its forward was replaced"


def is_fused(module: Any) -> bool:
    """Whether `run_experts` calls none of the module's own code."""
    return isinstance(_activation(module), str) and not getattr(module, "has_post_expert_norm", False)


def _activation(module: Any) -> str | Callable[[Tensor], Tensor]:
    """The name of a fused one where the module's is known to be the same, or else a function that is."""
    function = getattr(module, "act_fn", None)
    plain, gated = FUSED.get(torch.nn.SiLU if function is F.silu else type(function), (None, None))
    if isinstance(function, Module) and (has_users_hooks(function) or not _stock_name(type(function), "forward")):
        plain = gated = None
    if not module.has_gate:
        return plain or module.act_fn
    gate = _stock_name(type(module), "_apply_gate") if "_apply_gate" not in module.__dict__ else None
    if gate == "GptOssExperts._apply_gate":
        return lambda preact: clamped_gate(
            Gated(preact), Gate(float(module.alpha), float(module.limit), forced_backend())
        )
    return (
        gated if gated and (gate == "_default_apply_gate" or _has_plain_fp8_gate(module, gate)) else module._apply_gate
    )


def _has_plain_fp8_gate(module: Any, gate: str | None) -> bool:
    return gate == "FP8Experts._apply_gate" and quantized.read_experts(module) is not None


@constant_when_compiled
def _stock_name(kind: Any, method: str) -> str | None:
    """The method's own name, if all that it runs is a library's code."""
    return None if code_of(kind, method).foreign else getattr(kind, method).__code__.co_qualname
