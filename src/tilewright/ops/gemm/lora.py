"""`LoRA`, and how adapters travel among an operation's extras.

They come before any others. A weight's go by `<weight>.lora_a`, `.lora_b`, `.lora_scale` and `.lora_dropout`, and those
with dropout share the one `lora_seed`.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from tilewright.core.checks import FLOATS, check_shape, check_tensor
from tilewright.core.seeds import draw_seed
from tilewright.ops.gemm import checks

LARGEST_RANK = 256
SEED = "lora_seed"


class LoRA(NamedTuple):
    """A low-rank adapter, which adds `scale * (dropout(x) @ a.T) @ b.T` to a weight's product, before any activation.

    Attributes:
        a: `[r, in]`, or `[E, r, in]` for experts, with a rank of 1 to 256. Like a weight, it may be float32.
        b: `[out, r]`, or `[E, out, r]`.
        scale: This is PEFT's `lora_alpha / r`.
        dropout: The share of `x` that the adapter does not see. It always applies, so pass 0 in evaluation.
    """

    a: Tensor
    b: Tensor
    scale: float = 1.0
    dropout: float = 0.0


def one_for_each(given: Any, **weights: Tensor) -> dict[str, tuple[Any, Tensor]]:
    """Pairs the `lora` of a function of several weights with those."""
    if isinstance(given, LoRA) or not isinstance(given, Sequence) or len(given) != len(weights):
        raise TypeError(f"lora must be a tuple with a LoRA or None for each of {', '.join(weights)}")
    return {name: (x, weight) for x, (name, weight) in zip(given, weights.items(), strict=True)}


def as_extras(x: Tensor, adapted: Mapping[str, tuple[Any, Tensor]]) -> dict[str, Tensor | float | None]:
    """Checks each adapter against its weight."""
    found: dict[str, Tensor | float | None] = {}
    for name, (adapter, weight) in adapted.items():
        if adapter is not None:
            check("lora" if len(adapted) == 1 else f"{name}'s lora", adapter, x, weight)
            found |= {f"{name}.lora_a": adapter.a, f"{name}.lora_b": adapter.b}
            found |= {f"{name}.lora_scale": float(adapter.scale), f"{name}.lora_dropout": float(adapter.dropout)}
            if adapter.dropout and SEED not in found:
                found[SEED] = draw_seed(x.device)
    return found


def check(name: str, adapter: Any, x: Tensor, weight: Tensor) -> None:
    if not isinstance(adapter, LoRA):
        raise TypeError(f"{name} must be a tw.LoRA or None, got {type(adapter).__name__}")
    *experts, rows, columns = weight.shape
    axis = "E, " * (weight.ndim - 2)
    for part, factor in (("a", adapter.a), ("b", adapter.b)):
        check_tensor(f"{name}.{part}", factor, FLOATS, x)
        checks.operand_type("x", x, f"{name}.{part}", factor, master_weight=True)
    check_shape(f"{name}.a", adapter.a, f"[{axis}r, in]", (*experts, None, columns))
    check_shape(f"{name}.b", adapter.b, f"[{axis}out, r]", (*experts, rows, rank := adapter.a.shape[-2]))
    if not 1 <= rank <= LARGEST_RANK:
        raise ValueError(f"the rank of {name} must be from 1 to {LARGEST_RANK}, got {rank}")
    if not isinstance(adapter.scale, (int, float)) or not -math.inf < adapter.scale < math.inf:
        raise ValueError(f"{name}.scale must be a finite number, got {adapter.scale!r}")
    if not isinstance(adapter.dropout, (int, float)) or not 0 <= adapter.dropout < 1:
        raise ValueError(f"{name}.dropout must be at least 0 and below 1, got {adapter.dropout!r}")


def is_adapters(name: str) -> bool:
    return "lora_" in name


def among(extras: Mapping[str, Any], weight: str) -> LoRA | None:
    return LoRA(*(extras[f"{weight}.lora_{x}"] for x in LoRA._fields)) if f"{weight}.lora_a" in extras else None


def stream_of(extras: Mapping[str, Any], weight: str) -> int:
    """What sets the mask of this weight's adapter apart from the others'."""
    return list(extras).index(f"{weight}.lora_a")


def apart(t: Any, options: Any) -> tuple[tuple[Any, Any], tuple[Any, Any]]:
    """The call with only its adapters' extras, and the call with only the others."""
    names = options.extra_names.split()
    held = t.extras or ()
    numbers = options.extra_numbers
    own, others = ([x for x in names if is_adapters(x) == wanted] for wanted in (True, False))
    count = sum(map(is_adapters, names[: len(names) - len(numbers)]))

    def only(names: list[str], held: tuple[Tensor, ...], numbers: tuple[float, ...]) -> tuple[Any, Any]:
        return t._replace(extras=held or None), options._replace(extra_names=" ".join(names), extra_numbers=numbers)

    return only(own, held[:count], numbers[: len(own) - count]), only(others, held[count:], numbers[len(own) - count :])


def empty_gradients(t: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in t.extras or ())
