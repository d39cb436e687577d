"""Gives one module a `forward` that asks its `Part`, and checks in each call that the part still applies.

The module keeps its class, so tools that look for an exact class find it, and a patch of the class counts at once.
"""

import contextlib
import functools
import inspect
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch.nn import Module

from tilewright.hf.origin import Code, code_of, comes_from, function_of, hub_kernels_of, is_hub_kernel
from tilewright.hf.unchanged import Unchanged
from tilewright.runtime.torch_compat import REPLICATE, constant_when_compiled, hooks_of

PART, BASIS, COPIED = "_tilewright_part", "_tilewright_basis", "_tilewright_copied"
MANAGERS = ("torch.distributed.fsdp", "deepspeed", "accelerate")
PLACE = "layer_idx"  # The compiler must not see this setting, or it would make a graph for each layer.
REPLACED = "its forward was replaced"
PLAIN = (bool, int, float, str, type(None))


class Part(Protocol):
    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Calls `stock` for whatever it cannot do: a module may gain hooks or adapters at any time."""

    def why_not(self, module: Any, /) -> str | None:
        """Why a training step would not run all of it on tilewright now."""

    def renewed(self, module: Any, /) -> "Part | str":
        """The part for a module whose code or settings have changed, or why there is none."""


def stock(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


class Snapshot:
    """A module's code, and the settings that this code reads."""

    def __init__(self, module: Module, only_code: bool = False) -> None:
        self.code: Code = code_of(type(module), "forward")
        self.foreign = self.code.foreign  # a pickled `Code` is looked up anew, and may then be another
        names = sorted((self.code.names & vars(module).keys() | self.code.methods.keys()) - {"forward", "training"})
        names = [x for x in names if not only_code or x in self.code.methods or callable(vars(module).get(x))]
        self.settings = [(name, _summary(vars(module).get(name))) for name in names if name != PLACE]
        self.place = vars(module).get(PLACE)
        self.children = None if only_code else len(module._modules)
        config = vars(module).get("config") if "config" in names else None
        read = sorted(self.code.names & vars(config).keys()) if config is not None else []
        self.of_config = [(name, _summary(vars(config)[name])) for name in read]

    def holds(self, module: Any) -> bool:
        own = module.__dict__
        if self.children is not None and len(module._modules) != self.children:
            return False
        for name, value in self.settings:
            if (found := own.get(name)) is not value and _summary(found) != value:
                return False
        if not torch.compiler.is_compiling() and own.get(PLACE) != self.place:
            return False
        for name, value in self.of_config:
            if (found := module.config.__dict__.get(name)) is not value and _summary(found) != value:
                return False
        return self.code.stands(type(module)) and self.code.foreign == self.foreign


def _summary(value: Any) -> Any:
    if issubclass(kind := type(value), PLAIN):
        return value
    if issubclass(kind, (list, tuple)):
        return [_summary(x) for x in value]
    return function_of(value) if callable(value) else kind.__name__


class Basis:
    """What a module's part was recognised from, and what came of it."""

    reached_from = 0  # The id of the module's `forward` in the last training step that reached its part.

    def __init__(self, module: Module, part: Part, said: set[str], declined: str | None = None) -> None:
        self.declined = declined  # why the part does not apply at present
        self.said = said  # the warnings that have been given for its model
        self.ran: str | None = None  # after a training step: why that did not run it on tilewright, or ""
        # A part relies on the module's "settings", or only on its "code", which it runs itself, or on "nothing".
        relies_on = getattr(part, "relies_on", "settings")
        self.own = None if relies_on == "nothing" else Snapshot(module, relies_on == "code")
        skipped = [path for path in getattr(part, "skipped", ()) if isinstance(inner(module, path), Module)]
        self.children = [(path, Snapshot(inner(module, path))) for path in skipped]
        self.unchanged: Unchanged | None = None  # This has what is `remembered`.
        self.checked_within: object = None  # It last held while its whole model had these findings.

    def holds(self, module: Any) -> bool:
        if self.own is not None and not self.own.holds(module):
            return False
        if not torch.compiler.is_compiling() and self.unchanged is not None:
            if not self.unchanged.holds():
                self.unchanged = None
            elif self.unchanged.findings:  # The snapshots held when those were found.
                return True
        for path, snapshot in self.children:
            if not isinstance(child := inner(module, path), Module) or not snapshot.holds(child):
                return False
        return True


def inner(module: Module, path: str) -> Any:
    """The descendant, or the parameter, at this dotted path, or `None`."""
    found: Any = module
    for name in path.split(".") if path else ():
        found = getattr(found, name, None)
    return found


def part_of(module: Module) -> Any:
    return module.__dict__.get(PART)


def basis_of(module: Module) -> Basis:
    """A switched module's basis, renewed if it no longer holds. A module from a pickle of format 1 has none yet."""
    basis = module.__dict__.get(BASIS)
    within = current_call.within
    if within is not None and basis is not None and basis.checked_within is within:
        return basis
    if basis is None or not basis.holds(module):
        found = part_of(module).renewed(module)
        part, declined = (part_of(module), found) if isinstance(found, str) else (found, None)
        vars(module).update({PART: part, BASIS: Basis(module, part, basis.said if basis else set(), declined)})
    module.__dict__[BASIS].checked_within = within
    return module.__dict__[BASIS]


class _Call(threading.local):
    within: object = None  # The findings of the model whose call this thread is in, if that is `checked_once`.
    needs_only_loss = False  # Whether an enabled trainer is calling, and will read nothing but the loss.
    is_scoring = False  # Whether that is a trainer that compares models, which must then round alike.
    has_cache = False  # Whether the decoder that was called last was given one.


current_call = _Call()


@contextlib.contextmanager
def calling(**flags: bool) -> Iterator[None]:
    """Sets some of `current_call`'s."""
    outer = {name: getattr(current_call, name) for name in flags}
    vars(current_call).update(flags)
    try:
        yield
    finally:
        vars(current_call).update(outer)


def trains(module: Module) -> bool:
    """Whether to choose its kernels as for a training step."""
    return module.training or current_call.is_scoring


def why_declined(module: Module) -> str | None:
    """Why a switched module's part may not run now. A probe cannot run while the model is being compiled."""
    if not torch.compiler.is_compiling():
        return basis_of(module).declined
    basis = module.__dict__.get(BASIS)
    return basis and (basis.declined if basis.holds(module) else "its code or settings have changed")


def current_part(module: Module) -> Any:
    """The module's part for its code and settings as they are now, or `None`."""
    return None if part_of(module) is None or why_declined(module) else part_of(module)


def call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
    if PART not in module.__dict__:  # a wrapper has kept this since before `disable`
        return stock(module, *args, **kwargs)
    if (reason := why_declined(module)) is None:
        return part_of(module).run(module, *args, **kwargs)
    return getattr(part_of(module), "without", _without)(module, reason, *args, **kwargs)


def _without(module: Module, reason: str, /, *args: Any, **kwargs: Any) -> Any:
    return stock(module, *args, **kwargs)


def note(module: Module, reason: str | None) -> None:
    """Tells `explain` what a training step really ran, in a trainer's reference too."""
    if not torch.compiler.is_compiling() and trains(module) and (basis := module.__dict__.get(BASIS)):
        basis.ran = reason or ""
        basis.reached_from = id(module.__dict__.get("forward"))


def warn(module: Module, topic: str, message: str) -> None:
    """Gives a warning, once for each model and topic."""
    if torch.compiler.is_compiling():
        _warn_now(message)
    elif topic not in (said := basis_of(module).said):
        said.add(topic)
        _warn_now(message)


@constant_when_compiled
def _warn_now(message: str) -> None:
    warnings.warn(message, UserWarning, stacklevel=2)


class Handle:
    """What our methods are bound to. It does not keep its module alive, so a model is freed as soon as it is dropped.

    They are real methods, since the compiler would tell any other callable of one layer from that of the next.
    """

    def __init__(self, module: Module) -> None:
        self.module: Callable[[], Any] = weakref.ref(module)

    def __reduce__(self) -> tuple[Any, ...]:
        return Handle, (self.module(),)

    @property
    def forward(self) -> types.MethodType:
        return types.MethodType(_in_place_of(type(self.module()).forward), self)

    def replica(self) -> Module:
        replica: Module = getattr(type(module := self.module()), REPLICATE)(module)
        if comes_from(vars(module).get("forward"), __name__):
            attach(replica)
        return replica

    def state(self) -> dict[str, Any]:
        """Pickles and deep copies rebuild the `_Attached`, which switches the new module. `copy.copy` gives stock."""
        module = self.module()
        state: dict[str, Any] = module.__class__.__getstate__(module)
        if comes_from(state.get("forward"), __name__):
            del state["forward"], state["__getstate__"], state[REPLICATE]
            state[COPIED] = _Attached(module)
        return state


class _Attached(Handle):
    def __reduce__(self) -> tuple[Any, ...]:
        return attach, (self.module(),)


@functools.lru_cache(maxsize=1024)
def _in_place_of(function: Callable[..., Any]) -> Callable[..., Any]:
    """Trainers read its signature, and Accelerate binds it to the module itself."""

    def forward(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        return call(owner.module() if isinstance(owner, Handle) else owner, *args, **kwargs)

    vars(forward).update(__signature__=inspect.signature(function))
    return forward


def attach(module: Module) -> None:
    vars(module)["forward"] = Handle(module).forward
    _mind_copies(module)


def _mind_copies(module: Module) -> None:
    """A copy that shared our `forward` would run the first module."""
    vars(module).update({REPLICATE: Handle(module).replica, "__getstate__": Handle(module).state})


def is_ours(function: Any) -> bool:
    return isinstance(getattr(function, "__self__", None), Handle)


def _entry_of(module: Module) -> str:
    """Accelerate's `device_map` hooks call the `forward` that they saved on the module, under another name."""
    own = vars(module)
    return "_old_forward" if "_hf_hook" in own and "_old_forward" in own else "forward"


def _place_of(module: Module) -> Callable[[bool], None] | None:
    """What puts our `forward`, or stock's, where calls of the module end up. `None` behind a user's own wrapper.

    Accelerate's `prepare` keeps that function in a closure.
    """
    own, name = vars(module), _entry_of(module)

    def is_plain(function: Any) -> bool:
        is_stock = function_of(function) is type(module).forward or is_hub_kernel(module, function)
        return is_stock or comes_from(function, __name__)

    def on_the_module(ours: bool) -> None:
        if ours:
            own[name] = Handle(module).forward
        elif (kernel := hub_kernels_of(type(module)).get(own.get("_kernel_repo"))) or name != "forward":
            own[name] = types.MethodType(kernel or type(module).forward, module)
        else:
            own.pop(name, None)

    if name not in own or is_plain(own[name]):
        return on_the_module
    wrapper = autocast_around(own[name], is_plain)
    if name != "forward" or wrapper is None:
        return None

    def in_the_closure(ours: bool) -> None:
        put_inside(wrapper, module, Handle(module).forward if ours else types.MethodType(type(module).forward, module))

    return in_the_closure


def autocast_around(forward: Any, is_it: Callable[[Any], bool]) -> Any:
    """The innermost of the wrappers that Accelerate's `prepare` has put around such a function, or `None`."""
    wrapper = function_of(forward)
    while comes_from(wrapper, "accelerate", "torch.amp") and not is_it(getattr(wrapper, "__wrapped__", wrapper)):
        wrapper = getattr(wrapper, "__wrapped__", None)
    return wrapper if inspect.isfunction(wrapper) and comes_from(wrapper, "torch.amp") else None


def put_inside(wrapper: Any, module: Module, method: Any) -> None:
    (cell,) = [x for x in wrapper.__closure__ or () if x.cell_contents is vars(wrapper)["__wrapped__"]]
    vars(module)["_original_forward"] = method
    cell.cell_contents = vars(wrapper)["__wrapped__"] = method.__func__


def why_out_of_reach(module: Module) -> str | None:
    return REPLACED if _place_of(module) is None else None


def why_bypassed(module: Module) -> str | None:
    """Why the calls of a switched module may not reach its part."""
    forward = vars(module).get(_entry_of(module))
    ends_with_ours = forward is not None and comes_from(inspect.unwrap(function_of(forward)), __name__)
    return why_out_of_reach(module) if ends_with_ours else REPLACED


def take_back(module: Module) -> None:
    """Gives a switched module our `forward` again, if it has gone back to stock's."""
    if part_of(module) is not None and why_bypassed(module) and (place := _place_of(module)):
        place(True)


def switch(module: Module, part: Part, said: set[str]) -> None:
    place = _place_of(module)
    assert place is not None
    place(True)
    _mind_copies(module)
    vars(module).update({PART: part, BASIS: Basis(module, part, said)})


def switch_back(module: Module) -> None:
    if part_of(module) is not None and (place := _place_of(module)):
        place(False)
    for name in (PART, BASIS, COPIED, REPLICATE, "__getstate__") if part_of(module) is not None else ():
        vars(module).pop(name, None)


def has_hooks(module: Module) -> bool:
    """Whether calling the module does more than its class's `forward`, or our form of that."""
    return bool(hooks_of(module)) or is_wrapped(module) or type(module).__call__ is not Module.__call__


def is_wrapped(module: Module) -> bool:
    """Whether it has a `forward` of its own that is neither ours nor Transformers' choice from the Hub."""
    own = module.__dict__.get("forward")
    return not (own is None or is_ours(own) or is_hub_kernel(module, own))


def has_users_hooks(module: Module) -> bool:
    """The others gather, move or cast what goes in and out: FSDP's, ZeRO-3's and those of a `device_map`."""
    return has_hooks(module) and (type(module).__call__ is not Module.__call__ or has_hooks_beside(module, *MANAGERS))


def has_hooks_beside(module: Module, *packages: str) -> bool:
    """Whether it has a hook that comes from none of these, or a user's wrapper."""
    moving = getattr(hook := module.__dict__.get("_hf_hook"), "hooks", [hook] if hook else [])
    hooks = [*hooks_of(module), *[method for x in moving for method in (x.pre_forward, x.post_forward)]]
    return _place_of(module) is None or not all(comes_from(inspect.unwrap(function_of(x)), *packages) for x in hooks)
