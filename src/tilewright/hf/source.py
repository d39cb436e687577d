"""What a model's code refers to."""

import inspect
from collections.abc import Callable
from typing import Any


def mentions(function: Callable[..., Any], *names: str) -> bool:
    code = inspect.unwrap(function).__code__
    return set(names) <= {*code.co_names, *code.co_varnames}


def a_method_mentions(kind: type, *names: str) -> bool:
    return any(mentions(x, *names) for base in kind.__mro__ for x in vars(base).values() if inspect.isfunction(x))


def asks_for_attention(kind: type) -> bool:
    return a_method_mentions(kind, "ALL_ATTENTION_FUNCTIONS", "get_interface")
