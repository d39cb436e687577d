"""What a model's code refers to."""

import dis
import inspect
import itertools
from collections.abc import Callable
from typing import Any


def methods(kind: type) -> list[Callable[..., Any]]:
    return [inspect.unwrap(x) for base in kind.__mro__ for x in vars(base).values() if inspect.isfunction(x)]


def mentions(function: Callable[..., Any], *names: str) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code is not None and set(names) <= {*code.co_names, *code.co_varnames}


def a_method_mentions(kind: type, *names: str) -> bool:
    return any(mentions(x, *names) for x in methods(kind))


def asks_for_attention(kind: type) -> bool:
    return a_method_mentions(kind, "ALL_ATTENTION_FUNCTIONS", "get_interface")


def passes_keyword(kind: type, *names: str) -> bool:
    """Python keeps a call's keywords in a constant tuple."""
    constants = (x for method in methods(kind) for x in method.__code__.co_consts)
    return any(isinstance(x, tuple) and set(names) & set(x) for x in constants)


def hands_on_its_keywords(function: Callable[..., Any]) -> bool:
    """Whether it passes its `**kwargs` to anything but the loss."""
    loads = [x for x in dis.get_instructions(inspect.unwrap(function)) if x.opname.startswith("LOAD_FAST")]
    return sum("kwargs" in x.argrepr.split(", ") for x in loads) > mentions(function, "loss_function")


def takes_its_mask_for_a_tensor(kind: type) -> bool:
    """A layer that asks whether it runs on FlashAttention knows of other masks."""
    own = [x for x in methods(kind) if mentions(x, "dtype") and not mentions(x, "is_flash_attention_requested")]
    pairs = (pair for x in own for pair in itertools.pairwise(dis.get_instructions(x)))
    return any(
        a.opname.startswith("LOAD_FAST") and a.argrepr.endswith("_mask") and b.argval == "dtype" for a, b in pairs
    )


def names_in(kind: type) -> set[str]:
    """The names that the class's own methods use. Those that it inherits from PyTorch do not count."""
    own = [x for base in kind.__mro__ if not base.__module__.startswith("torch.") for x in vars(base).values()]
    return {name for x in own if inspect.isfunction(x) for name in inspect.unwrap(x).__code__.co_names}
