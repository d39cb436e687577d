"""Reads the quantized layers and experts of bitsandbytes and Transformers, so that we can decode their weights."""

import math
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from tilewright.core.checks import FLOATS
from tilewright.hf.origin import comes_from
from tilewright.hf.switch import has_hooks, note, stock, warn
from tilewright.ops.gemm.problem import FP8, Storage
from tilewright.ops.moe.problem import StoredExperts
from tilewright.runtime.integers import cdiv

FINE_GRAINED = "transformers.integrations.finegrained_fp8"
BLOCK_WIDTHS = (32, 64, 128)
ONLY_IN_BLOCKS = "its weight is quantized, and only a block decodes that"
UNUSUAL = "is quantized in a way that a block does not know"


class Stored(NamedTuple):
    storage: Storage
    tensors: dict[str, Tensor]  # They go by the names that the kind's file in `ops.gemm.storage` gives them.


def _kind(package: str, name: str) -> Any:
    return getattr(sys.modules.get(package), name, None)


def is_quantized(module: Module) -> bool:
    four_bit = _kind("bitsandbytes.nn.modules", "Linear4bit")
    return type(module) in (four_bit, _kind(FINE_GRAINED, "FP8Linear"))


def read(module: Any) -> Stored | str:
    """Reads a quantized layer, or says why we cannot.

    These libraries swap a weight's tensors behind its back, so the result serves for one call only.
    """
    if torch.compiler.is_compiling():
        return "is quantized, and is being compiled"
    if has_hooks(module) or "parametrizations" in module._modules:
        return "has hooks"
    if not comes_from(type(module).forward, "bitsandbytes", "transformers"):
        return "runs code that is not its library's own"
    found = _scaled_fp8(module) if hasattr(module, "weight_scale_inv") else _four_bit(module)
    if found is None or not all(type(x) is Tensor and x.is_contiguous() for x in found.tensors.values()):
        return UNUSUAL
    return found if all(x.device == module.weight.device for x in found.tensors.values()) else UNUSUAL


def _four_bit(module: Any) -> Stored | None:
    state = getattr(module.weight, "quant_state", None)
    shape = (module.out_features, module.in_features)
    if state is None or getattr(state, "packing_format_for_cpu", False) or tuple(state.shape) != shape:
        return None
    codes = module.weight.data.view(torch.uint8)
    blocks = cdiv(math.prod(shape), state.blocksize)
    if shape[1] % 8 or state.blocksize % 8 or codes.data_ptr() % 4 or 2 * codes.numel() != math.prod(shape):
        return None
    floats = {"table": (state.code, 16), "scales": (state.absmax, blocks)}
    if state.nested:
        floats = {"table": floats["table"], "scale_table": (state.state2.code, 256), "scale_offset": (state.offset, 1)}
        floats["scale_scales"] = state.state2.absmax, cdiv(blocks, state.state2.blocksize)
        if not _is(state.absmax, torch.uint8, blocks) or state.state2.dtype != torch.float32:
            return None
    if state.dtype not in FLOATS or not all(_is(x, torch.float32, count) for x, count in floats.values()):
        return None
    storage = Storage("four_bit", shape, (state.blocksize, state.state2.blocksize if state.nested else 0), state.dtype)
    return Stored(storage, {"weight": codes, "scales": state.absmax} | {name: x for name, (x, _) in floats.items()})


def _is(x: Any, dtype: torch.dtype, count: int) -> bool:
    return isinstance(x, Tensor) and x.dtype == dtype and x.numel() == count


def _scaled_fp8(module: Any) -> Stored | None:
    weight = module.weight
    scales = module.weight_scale_inv
    block = tuple(module.block_size or ())
    if weight.dtype != FP8 or scales.dtype != torch.float32 or len(block) != 2 or block[1] not in BLOCK_WIDTHS:
        return None
    if module.activation_scale is not None or tuple(scales.shape) != tuple(map(cdiv, weight.shape, block)):
        return None
    storage = Storage("scaled_fp8", (weight.shape[0], weight.shape[1]), (block[0], block[1]))
    return Stored(storage, {"weight": weight.data.view(torch.uint8), "scales": scales.data})


def read_experts(module: Any) -> StoredExperts | None:
    """Reads the experts, if they are Transformers' FP8 experts with a plain gate, and their blocks divide their
    weights.
    """
    if not isinstance(module, _kind(FINE_GRAINED, "FP8Experts") or ()) or module.activation_scheme != "dynamic":
        return None
    if any([getattr(module, name, None) is not None for name in ("limit", "swiglu_alpha", "gate_softcap")]):
        return None
    names = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
    block = tuple(module.block_size or ())
    weights, scales = ([getattr(module, name + ending).detach() for name in names] for ending in ("", "_scale_inv"))
    if len(block) != 2 or block[1] not in BLOCK_WIDTHS:
        return None
    for weight, scale in zip(weights, scales, strict=True):
        is_plain = all([type(x) is Tensor and x.ndim == 3 and x.is_contiguous() for x in (weight, scale)])
        if not is_plain or (weight.dtype, scale.dtype) != (FP8, torch.float32):
            return None
        if tuple(weight.shape) != (len(scale), scale.shape[1] * block[0], scale.shape[2] * block[1]):
            return None
    return StoredExperts(
        weights[0].view(torch.uint8), weights[1].view(torch.uint8), scales[0], scales[1], (block[0], block[1])
    )


@dataclass(frozen=True)
class InFp8:
    """The part of a quantized layer under `fp8=True`. It runs only when no block has done the layer's work."""

    fp8 = True
    relies_on = "nothing"

    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        note(module, ONLY_IN_BLOCKS)
        warn(module, "fp8", f"tw.hf.enable's fp8=True has no effect on a linear layer: {ONLY_IN_BLOCKS}")
        return stock(module, *args, **kwargs)

    def why_not(self, module: Any, /) -> str | None:
        return ONLY_IN_BLOCKS

    def renewed(self, module: Any, /) -> "InFp8":
        return self
