"""Keeps what was found out about a switched module, and checks a whole model only once in each of its calls."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

from torch.nn import Module

from tilewright.hf.origin import code_of, comes_from, why_not_stock
from tilewright.hf.switch import BASIS, basis_of, current_call, has_hooks_beside, is_wrapped
from tilewright.hf.unchanged import Unchanged, inside
from tilewright.runtime.torch_compat import hooks_of, within_compiled_call

T = TypeVar("T")
# The layers of these packages work on each token alone, or only call the layers that they wrap.
BY_TOKEN = ("peft.tuners.lora", "peft.tuners.trainable_tokens", "peft.utils.other", "bitsandbytes")


def remembered(module: Module, key: object, find: Callable[[], T], lasts: Callable[[T], bool] = lambda _: True) -> T:
    """`find()` for a switched module whose basis was just checked, or its last result if nothing inside has changed.

    A compiled check does not look inside, so nothing is remembered within a compiled call.
    """
    if within_compiled_call():
        return find()
    basis = module.__dict__[BASIS]
    known: T | None = basis.unchanged and basis.unchanged.findings.get(key)
    if known is not None:
        return known
    if lasts(found := find()):
        basis = basis_of(module)  # It is filed under the present state of the flags, whoever has asked.
        basis.unchanged = basis.unchanged or Unchanged(module)
        basis.unchanged.findings[key] = found
    return found


@contextlib.contextmanager
def checked_once(model: Module) -> Iterator[None]:
    """Surrounds a call of a switched model.

    If only libraries' code runs inside, one check stands for all its parts'.
    """
    is_outermost = not within_compiled_call() and current_call.within is None
    if not (is_outermost and remembered(model, "quiet", lambda: _is_quiet(model))):
        yield
        return
    basis = model.__dict__[BASIS]
    current_call.within = basis.checked_within = basis.unchanged.findings
    try:
        yield
    finally:
        current_call.within = None


def _is_quiet(model: Module) -> bool:
    return not why_not_stock(model) and runs_only_libraries_code(model)


def runs_only_libraries_code(model: Module, *hooks_of_packages: str) -> bool:
    """Whether its descendants run no code or hook of a user's.

    Transformers' own hooks only collect results, or make the embeddings need a gradient.
    """
    harmless = "transformers.utils.output_capturing", "transformers.modeling_utils", *hooks_of_packages
    modules = list(inside(model))
    if any([(hooks_of(x) or is_wrapped(x)) and has_hooks_beside(x, *harmless) for x in modules]):
        return False
    return all([_is_known(kind) for kind in {type(x) for x in modules}])


def _is_known(kind: type[Module]) -> bool:
    if kind.__call__ is not Module.__call__ and not comes_from(kind.__call__, "transformers", "torch", "peft"):
        return False
    return code_of(kind, "forward").foreign is None or comes_from(kind.forward, *BY_TOKEN)
