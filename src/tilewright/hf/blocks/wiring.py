"""Finds out whether a layer is a block, and with which choices, by following the wires of a `Watch`."""

import enum
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from tilewright.hf.blocks import recurrence
from tilewright.hf.blocks.watch import LENGTH, CacheUse, Call, Unlike, Watch, require
from tilewright.hf.parts import norm, probe, rotary, tensors_in
from tilewright.hf.switch import current_part, stock
from tilewright.ops.block.problem import Branch, Design, Heads, Norm
from tilewright.ops.gemm.problem import ACTIVATIONS, GATES
from tilewright.ops.gemm.reference import FUNCTIONS

# These keywords mean nothing to attention beside a mask, or reach it from the layer's own.
PASSED_ON = {"position_ids", "position_embeddings", "use_cache", "output_attentions", "deterministic"}
DECLARED = ("is_causal", "sliding_window")  # Without a mask, these say which keys count.


class Extent(enum.IntEnum):
    """How much of a layer a block does. The layer's parts, or its own code, do the rest."""

    WHOLE, ATTENTION_HALF, ATTENTION_MODULE = range(3)


class Rest(NamedTuple):
    """The MLP half, if it is one child between norms, as experts are."""

    branch: Branch  # Its `last` is that child.
    returns_pair: bool


class Wiring(NamedTuple):
    """Modules go by their paths within the layer."""

    extent: Extent
    design: Design
    attention: str
    rotation: rotary.Form | None
    scale: float | None
    softcap: float | None
    dropout: float
    declared: tuple[tuple[str, Any], ...]
    cache: CacheUse | None
    shares_as: str | None  # The name under which it passes its keys and values on to later layers.
    rest: Rest | None
    factor: str | None  # A buffer that the layer's result is multiplied by.
    droppers: tuple[str, ...]  # For each branch, the module whose training mode turns its dropout on.
    skipped: tuple[str, ...]  # A block stands for these modules' code, beside that of its linear layers and norms.


def _by_token(x: Tensor) -> Tensor:
    return (x.transpose(1, 2) if x.ndim == 4 and x.shape[2] == LENGTH else x).flatten(2)


def _same(x: Any, y: Tensor) -> bool:
    return isinstance(x, Tensor) and x.ndim >= 3 and torch.equal(_by_token(x), _by_token(y))


def _is_given(x: Tensor, call: Call) -> bool:
    return _same(call.given, x)


@torch.enable_grad()
def _activation_of(module: Module) -> str | None:
    if list(tensors_in(module)) or probe.why_not(module):
        return None
    x = probe.random(3, 16) * torch.tensor([[1.0], [20.0], [1000.0]], dtype=torch.float32)
    theirs = probe.outcome(lambda y: stock(module, y.clone()), x)
    return next((name for name, f in FUNCTIONS.items() if name and probe.agree(theirs, probe.outcome(f, x))), None)


class _Reader:
    """Goes from the layer's input to its result, and accounts for each call once."""

    def __init__(self, layer: Module, watch: Watch, norms_sums: bool) -> None:
        self.layer = layer
        self.watch = watch
        self.norms_sums = norms_sums
        self.calls = list(watch.calls)
        self.droppers: list[str] = []
        self.activations: list[str] = []

    def wiring(self, extent: Extent) -> Wiring:
        watch, rest = self.watch, None
        before, entered = self._normed(watch.x)
        design, last = (
            self._attention(entered) if watch.recurrence is None else self._recurrence(watch.recurrence, entered)
        )
        branch, stream = self._joined(last, before, None if extent == Extent.ATTENTION_MODULE else watch.x)
        design = design._replace(attention=branch)
        if extent != Extent.ATTENTION_MODULE:
            before, entered = self._normed(stream)
            if extent == Extent.WHOLE:
                up, activation, last = self._mlp(entered)
                branch, stream = self._joined(last, before, stream)
                design = design._replace(mlp=branch, up=up, activation=activation)
            else:
                branch, stream = self._joined(self._reader_of(entered, "its MLP is not one module"), before, stream)
                rest = Rest(branch, watch.mlp_returns_pair)
        factor = self._factor(stream, extent)
        require(not self.calls and len(set(watch.rotations)) <= 1, "it has more parts than a block")
        keywords = {name: x for name, x in watch.keywords.items() if name not in PASSED_ON}
        given = keywords.pop("s_aux", None)
        sinks = next((name for name, x in watch.own.items() if x is given and x.ndim == 1), "")
        require(given is None or sinks, "its sinks are not one of its parameters")
        numbers = keywords.pop("scaling", None), keywords.pop("softcap", None) or None, keywords.pop("dropout", 0.0)
        declared = tuple((name, keywords.pop(name)) for name in DECLARED if name in keywords)
        require(not keywords, f"it passes {min(keywords, default='')} to attention")
        rotation = watch.rotations[0] if watch.rotations else None
        of_recurrence = () if (own := design.recurrence) is None else (watch.attention, own.conv, own.norm.name)
        return Wiring(
            extent,
            design._replace(sinks=sinks, interleaved=bool(rotation and rotation.interleaved)),
            watch.attention,
            rotation,
            *numbers,
            declared,
            watch.cache,
            self._shared_as(),
            rest,
            factor,
            tuple(self.droppers),
            (*filter(None, watch.opened), *self.activations, *of_recurrence),
        )

    def _recurrence(self, design: Design, entered: Tensor) -> tuple[Design, Call]:
        call = self._named("<recurrence>", "it does not call its mixer")
        require(_same(call.given, entered), "its mixer's input goes through more than a norm")
        return design, call._replace(name=design.attention.last)

    def _attention(self, entered: Tensor) -> tuple[Design, Call]:
        size = self.watch.heads[0].shape[3]
        projected = self._linear_layers_on(entered)
        require(all(x.shape[2:] == (LENGTH, size) for x in self.watch.heads), "its heads differ in size")
        (q, rotates_q), (k, rotates_k), (v, rotates_v) = (self._trail(x, size, projected) for x in self.watch.heads)
        require(rotates_q == rotates_k and not rotates_v and not v.norm_spans_heads, "it treats V like Q and K")
        require(k.number == v.number and q.number % k.number == 0, "its keys and values are not groups of heads")
        attended = _by_token(self._named("<attention>", "it does not attend").returned)
        gate = None
        if gated := self._take(lambda call: call.name == "<sigmoid>" and _by_token(call.given).shape == attended.shape):
            attended = attended * _by_token(gated.returned)
            gate = _heads_among(projected, gated.given, size)
        last = self._reader_of(attended, "attention's result goes through more than a gate and one layer")
        design = Design(size, q, k, v, Branch(last.name), gate=gate)
        distinct = [x for role, x in design.heads.items() if not (role == "v" and x[:4] == k[:4] and x.norm and k.norm)]
        for call in projected:
            columns = sorted(n for x in distinct if x.layer == call.name for n in _columns(x, size))
            require(columns == list(range(call.returned.shape[2])), "its projections are not just Q, K, V and a gate")
        require(self._is_linear(last), "attention's result does not go into a linear layer")
        return design, last

    def _trail(self, x: Tensor, size: int, projected: list[Call]) -> tuple[Heads, bool]:
        """Follows one of attention's inputs back to its projection, and also tells whether it was rotated."""

        def back_through(is_it: Callable[[Call], object]) -> Call | None:
            nonlocal x
            call = self._take(lambda call: bool(is_it(call)) and _same(call.returned, x))
            require(call is None or call.given.ndim == 3 or call.given.shape[3] == size, "it regroups its heads")
            x = x if call is None else call.given
            return call

        back_through(lambda call: call.name == "<cache>")
        rotation, normed = back_through(lambda call: call.name == "<rotation>"), back_through(self._norm_of)
        heads = _heads_among(projected, x, size)
        if normed:
            heads = heads._replace(norm=self._norm_of(normed), norm_spans_heads=normed.given.shape[-1] != size)
            require(heads.step == size or not heads.norm_spans_heads, "it regroups its heads")
        return heads, rotation is not None

    def _mlp(self, entered: Tensor) -> tuple[tuple[str, ...], str, Call]:
        """The first layers, the activation and the last layer's call."""
        unlike = "its MLP is not an activation or a gate between linear layers"
        for first in itertools.permutations(self._linear_layers_on(entered)):
            require(1 <= len(first) <= 2, unlike)
            results = [call.returned for call in first]
            for halves in [results, results[0].chunk(2, -1)] if len(first) == 1 else [results]:
                if not (call := self._take(functools.partial(_is_given, halves[0]))):
                    continue
                is_inline = call.name.startswith("<")
                name = call.name.strip("<>") if is_inline else _activation_of(self.layer.get_submodule(call.name))
                name = name if len(halves) == 1 else next((gate for gate, x in GATES.items() if x == name), None)
                last = self._reader_of(call.returned if len(halves) == 1 else call.returned * halves[1], unlike)
                require(name in ACTIVATIONS and self._is_linear(last), unlike)
                self.activations += [] if is_inline else [call.name]
                return tuple(call.name for call in first), name or "", last
        raise Unlike(unlike)

    def _joined(self, last: Call, before: Norm | None, stream: Tensor | None) -> tuple[Branch, Tensor]:
        """The branch that this call ends, and the stream after it."""
        after, result = (None, last.returned) if stream is None else self._normed(last.returned)
        dropout = self._take(lambda call: call.name == "<dropout>" and _same(call.given, result))
        branch = Branch(last.name, before, after, dropout.rate if dropout else 0.0, joins=stream is not None)
        require(branch.dropout < 1, "it drops everything")
        result = dropout.returned if dropout else result
        self.droppers.append(dropout.owner if dropout else "")
        if stream is None:
            return branch, result
        used = [call.given for call in self.calls]
        for number in (1.0, *(x for x in vars(self.layer).values() if isinstance(x, float))):
            total = stream + result * number
            if any(_same(x, total) for x in used) or (not used and self._ends_with(total) is not None):
                of_sum, total = self._normed(total) if self.norms_sums else (None, total)
                require(not (after and of_sum), "it has more parts than a block")
                return branch._replace(multiplier=number, of_sum=of_sum), total
        raise Unlike("a branch's result is not added to its input")

    def _ends_with(self, x: Tensor) -> str | None:
        """The name of a factor by which the result differs from `x`, "" if it is just `x`, and otherwise `None`."""
        factors = {"": 1.0} | {name: y for name, y in self.watch.own.items() if y.numel() == 1 and "." not in name}
        return next((name for name, factor in factors.items() if _same(self.watch.returned, x * factor)), None)

    def _factor(self, stream: Tensor, extent: Extent) -> str | None:
        returned = self.watch.returned
        if extent == Extent.ATTENTION_MODULE and self.watch.recurrence is None:
            is_pair = type(returned) is tuple and len(returned) == 2 and returned[1] is None
            require(is_pair and _same(returned[0], stream) and returned[0].ndim == 3, "its attention returns more")
            return None
        require((factor := self._ends_with(stream)) is not None and returned.ndim == 3, "its result is not the sum")
        return factor or None

    def _shared_as(self) -> str | None:
        shared = list(self.watch.shared.items())
        is_plain = all(len(x) == 2 and all(map(torch.equal, x, self.watch.heads[1:])) for _, x in shared)
        require(is_plain and len(shared) <= 1, "it passes on more than its keys and values")
        return shared[0][0] if shared else None

    def _take(self, is_it: Callable[[Call], bool]) -> Call | None:
        index = next((i for i, call in enumerate(self.calls) if is_it(call)), None)
        return None if index is None else self.calls.pop(index)

    def _named(self, name: str, otherwise: str) -> Call:
        if (call := self._take(lambda call: call.name == name)) is None:
            raise Unlike(otherwise)
        return call

    def _reader_of(self, x: Tensor, otherwise: str) -> Call:
        if (
            call := self._take(lambda call: "<" not in call.name and call.given.ndim == 3 and _same(call.given, x))
        ) is None:
            raise Unlike(otherwise)
        return call

    def _linear_layers_on(self, x: Tensor) -> list[Call]:
        return list(
            iter(functools.partial(self._take, lambda call: self._is_linear(call) and torch.equal(call.given, x)), None)
        )

    def _is_linear(self, call: Call) -> bool:
        return "<" not in call.name and hasattr(self.layer.get_submodule(call.name), "in_features")

    def _norm_of(self, call: Call) -> Norm | None:
        if "<" in call.name or not isinstance(
            part := current_part(x := self.layer.get_submodule(call.name)), norm.Norm
        ):
            return None
        return Norm(call.name, getattr(x, part.eps), part.offset, part.centred)

    def _normed(self, x: Tensor) -> tuple[Norm | None, Tensor]:
        call = self._take(lambda call: torch.equal(call.given, x) and bool(self._norm_of(call)))
        return (None, x) if call is None else (self._norm_of(call), call.returned)


def _columns(heads: Heads, size: int) -> list[int]:
    return [heads.start + head * heads.step + i for head in range(heads.number) for i in range(size)]


def _heads_among(projected: list[Call], x: Tensor, size: int) -> Heads:
    """Finds the heads of `x` among the projections' results.

    They lie side by side in a layer's result, or alternate with others over its whole width.
    """
    x = _by_token(x)
    number = x.shape[2] // size
    for call in projected:
        width = call.returned.shape[2]
        for start, step in itertools.product(
            (call.returned[0, 0] == x[0, 0, 0]).nonzero()[:, 0].tolist(), (size, width // number)
        ):
            heads = Heads(call.name, number, start, step)
            fits = start + number * size <= width if step == size else width % number == 0 and start + size <= step
            if fits and torch.equal(call.returned[..., _columns(heads, size)], x):
                return heads
    raise Unlike("Q, K or V goes through more than a projection, a norm and a rotation")


def _in_evaluation(wiring: Wiring) -> Wiring:
    """What must be the same with dropout off and a cache."""
    design, rest = wiring.design, wiring.rest
    attention, mlp = (x and x._replace(dropout=0.0) for x in (design.attention, design.mlp))
    design = design._replace(attention=attention, mlp=mlp)  # type: ignore[arg-type]
    rest = rest and rest._replace(branch=rest.branch._replace(dropout=0.0))
    return wiring._replace(design=design, rest=rest, dropout=0.0, cache=None, droppers=())


def find(layer: Module, attention: str, extent: Extent) -> Wiring | str:
    """Finds the layer's wiring to this extent, or why it has none. Its children must be switched already."""
    reasons = []
    root = attention if extent == Extent.ATTENTION_MODULE else ""
    if "." in root:
        return "its attention lies deeper than its children"
    recurs = recurrence.is_candidate(mixer := layer.get_submodule(attention))
    for returns_pair in (False, True) if extent == Extent.ATTENTION_HALF else (False,):
        try:
            with probe.probing(), torch.no_grad():
                design = recurrence.design_of(mixer, attention) if recurs else None
                settings = layer, attention, root, extent == Extent.WHOLE, returns_pair, design
                training, generating = (_read(layer, Watch(*settings, x), extent) for x in (True, False))
            require(_in_evaluation(training) == _in_evaluation(generating), "it runs otherwise in evaluation")
            return training._replace(cache=generating.cache)
        except Unlike as unlike:
            reasons.append(str(unlike))
        except Exception:  # A layer that is something else may fail in any way.
            reasons.append("its code is not a block's")
    return reasons[0]


def _read(layer: Module, watch: Watch, extent: Extent) -> Wiring:
    """A norm after attention's sum is the MLP's first step, or else, as in BERT, a part of the stream itself."""
    try:
        return _Reader(layer, watch, norms_sums=False).wiring(extent)
    except Unlike as unlike:
        if extent != Extent.WHOLE:
            raise
        try:
            return _Reader(layer, watch, norms_sums=True).wiring(extent)
        except Unlike:
            raise unlike from None
