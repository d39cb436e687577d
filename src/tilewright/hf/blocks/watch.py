"""Runs a layer's own code with stubs in place of its parts.

Each linear layer, norm, activation and dropout, the rotation, the cache and the attention function note their input
and return fresh random numbers. So every wire between them shows as two tensors that are equal. The code in between may
only take views, add and multiply, which leaves nothing that a larger or longer input could reveal.
"""

import contextlib
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from tilewright.hf.functions import rebound
from tilewright.hf.origin import code_of, why_not_stock
from tilewright.hf.parts import cache_in, norm, probe, rotary, tensors_of
from tilewright.hf.switch import part_of
from tilewright.ops.block.problem import Design
from tilewright.runtime.torch_compat import bare_copy

BATCH, LENGTH = 2, 13
VIEWS = {"size", "dim", "view", "reshape", "transpose", "permute", "contiguous", "flatten", "unflatten"}
VIEWS |= {"__get__", "__getitem__", "chunk", "split", "unbind"}
ARITHMETIC = {"add", "mul", "add_", "mul_", "__add__", "__mul__", "__rmul__", "__iadd__", "__imul__"}
INLINE = ("sigmoid", "silu", "relu")  # Some code calls these activations as functions.
SHARED = "shared_kv_states"  # Gemma 4's layers pass their keys and values on in this dictionary.


class Unlike(Exception):
    """The layer is not a block. The message says why."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unlike(reason)


class Call(NamedTuple):
    name: str  # A module's path within the layer, or a word in angle brackets.
    given: Tensor
    returned: Tensor
    rate: float = 0.0  # A dropout has this,
    owner: str = ""  # and the path of the module whose training mode turns it on.


class CacheUse(NamedTuple):
    """How a layer updates its cache."""

    passes_keywords: bool
    keyword: str = ""  # A recurrence updates the cache itself, and takes it under this name.

    def update(self, attention: Any, keywords: dict[str, Any], k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        k, v = cache_in(keywords).update(
            k, v, attention.layer_idx, **{"kwargs": keywords} if self.passes_keywords else {}
        )
        return k, v


class Stub:
    """Stands in for a module: it has the module's attributes, but calls another function."""

    def __init__(self, module: Module, call: Callable[..., Any]) -> None:
        vars(self).update(_module=module, _call=call)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)


class Watch(TorchFunctionMode):
    """One run of the layer's code, or only of its attention's.

    Args:
        layer: Its children are switched already.
        attention: The path of the module that attends.
        root: The path of the module to run.
        opens_mlp: Whether to run the code of every child that has children. Otherwise the MLP is a single stub.
        mlp_returns_pair: Some modules of experts return their router's scores too.
        recurrence: The design of that module, if it is a recurrence. It is then a single stub.
        training: Otherwise it is given a cache, if it takes one.
    """

    def __init__(
        self,
        layer: Module,
        attention: str,
        root: str,
        opens_mlp: bool,
        mlp_returns_pair: bool,
        recurrence: Design | None,
        training: bool,
    ) -> None:
        super().__init__()
        self.attention, self.opens_mlp, self.mlp_returns_pair = attention, opens_mlp, mlp_returns_pair
        self.recurrence = recurrence
        self.calls: list[Call] = []
        self.heads: tuple[Tensor, ...] = ()
        self.keywords: dict[str, Any] = {}  # Attention was given these.
        self.rotations: list[rotary.Form] = []
        self.cache: CacheUse | None = None
        self.shared: dict[str, Any] = {}
        self.opened: dict[str, Module] = {}  # The modules whose code ran, by path.
        self.own: dict[str, Tensor] = {}  # Their own parameters and buffers are random too.
        self._training, self._running, self._is_noting = training, root, False
        self._mask = object()
        self._tables = (object(), object())
        module = layer.get_submodule(root)
        width: Any = next(x.in_features for x in layer.get_submodule(attention).children() if hasattr(x, "in_features"))
        width = width if recurrence is None else layer.get_submodule(recurrence.projections[0]).in_features
        self.x = probe.random(BATCH, LENGTH, width)
        cache = None if training else types.SimpleNamespace(update=self._update)
        offered = {"attention_mask": self._mask, "position_embeddings": self._tables, SHARED: self.shared}
        offered |= dict.fromkeys(("cache", "past_key_values"), cache)
        taken = inspect.signature(type(module).forward).parameters
        run = (self._stub if root else self._opened)(module, root)
        x = self.x.clone()
        with self:
            self.returned = run(x, **{name: value for name, value in offered.items() if name in taken})
        require(torch.equal(x, self.x), "it changes its input")

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__name__
        kwargs = kwargs or {}
        if function is F.dropout:
            is_on = kwargs["p"] and kwargs["training"]
            return self._note("<dropout>", args[0], rate=kwargs["p"], owner=self._running) if is_on else args[0]
        if name in INLINE and not any(kwargs.values()):
            return self._note(f"<{name}>", args[0])
        require(self._is_noting or name in VIEWS or name in ARITHMETIC, f"its code calls {name}")
        if name == "__get__" and function.__self__.__name__ == "dtype" and not self._is_noting:
            names = code_of(type(self.opened[self._running]), "forward").names
            require(not names & probe.THRESHOLDS, "it clamps values of some types")
        return function(*args, **kwargs)

    @contextlib.contextmanager
    def _noting(self) -> Iterator[None]:
        outer, self._is_noting = self._is_noting, True
        yield
        self._is_noting = outer

    def _note(self, name: str, x: Tensor, width: int | None = None, **more: Any) -> Tensor:
        with self._noting():
            self.calls.append(Call(name, x.clone(), probe.random(*x.shape[:-1], width or x.shape[-1]), **more))
            return self.calls[-1].returned.clone()

    def _opened(self, module: Module, path: str) -> Stub:
        """Runs the module's own code, on a twin whose children are stubs."""
        twin = bare_copy(module)
        prefix = f"{path}." if path else ""
        read = code_of(type(module), "forward").names
        own = [(name, x) for name, x in tensors_of(module).items() if name in read]
        numbers = {name: probe.random(*x.shape) for name, x in own if x.is_floating_point()}
        self.own |= {prefix + name: x for name, x in numbers.items()}
        children = {name: self._stub(x, prefix + name) for name, x in module._modules.items() if x is not None}
        vars(twin).update(numbers | children, training=self._training, gradient_checkpointing=False)
        forward = type(module).forward
        if path == self.attention:
            names: dict[str, Any] = {name: self._rotation(form) for name, form in getattr(part_of(module), "forms", ())}
            names["ALL_ATTENTION_FUNCTIONS"] = types.SimpleNamespace(get_interface=lambda *_: self._attend)
            forward = rebound(forward, names)

        def run(*args: Any, **kwargs: Any) -> Any:
            with self._noting():
                require(not (reason := why_not_stock(module)), reason or "")
            outer, self._running, self.opened[path] = self._running, path, module
            returned = forward(twin, *args, **kwargs)
            self._running = outer
            return returned

        return Stub(twin, run)

    def _stub(self, child: Module, path: str) -> Stub:
        if self.recurrence is not None and path == self.attention:
            return Stub(child, self._recur)
        is_container = bool(child._modules) and not hasattr(child, "in_features")
        leads_to_attention = f"{self.attention}.".startswith(f"{path}.")
        if (
            leads_to_attention
            or type(child) in (torch.nn.Dropout, torch.nn.Identity)
            or (is_container and self.opens_mlp)
        ):
            return self._opened(child, path)
        is_pair = self.mlp_returns_pair and is_container and not norm.is_candidate(child)

        def note(x: Tensor) -> Any:
            out = self._note(path, x, getattr(child, "out_features", None))
            return (out, None) if is_pair else out

        return Stub(child, note)

    def _rotation(self, form: rotary.Form) -> Callable[..., Any]:
        def rotate(*args: Any, unsqueeze_dim: int = 1) -> Any:
            *tensors, cos, sin = args
            plain = cos is self._tables[0] and sin is self._tables[1] and unsqueeze_dim in (1, *form.axes)
            require(plain and all(x.shape[3 - unsqueeze_dim] == LENGTH for x in tensors), "its rotation is unusual")
            self.rotations.append(form)
            rotated = tuple(self._note("<rotation>", x) for x in tensors)
            return rotated[0] if len(rotated) == 1 else rotated

        return rotate

    def _update(self, k: Tensor, v: Tensor, index: int, kwargs: object = None) -> tuple[Tensor, Tensor]:
        is_plain = k.shape[2] == v.shape[2] == LENGTH and index == self.opened[self.attention].layer_idx
        require(is_plain, "its cache is laid out otherwise")
        self.cache = CacheUse(kwargs is not None)
        return self._note("<cache>", k), self._note("<cache>", v)

    def _recur(self, hidden_states: Tensor, attention_mask: Any = None, **keywords: Any) -> Tensor:
        unknown = {name for name, x in keywords.items() if x is not None} - {"cache", "cache_params"}
        require(attention_mask is self._mask and not unknown, "its mixer gets more than its input and the model's mask")
        if names := [name for name, x in keywords.items() if isinstance(x, types.SimpleNamespace)]:
            self.cache = CacheUse(False, *names)
        return self._note("<recurrence>", hidden_states)

    def _attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **keywords: Any) -> Any:
        require(not self.heads and attention_mask is self._mask, "it does not attend once, with the model's mask")
        with self._noting():
            self.heads = q.clone(), k.clone(), v.clone()
        self.keywords = {name: x for name, x in keywords.items() if x is not None}
        return self._note("<attention>", q.transpose(1, 2).contiguous()), None
