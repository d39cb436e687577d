"""Keeps packed documents apart in the layers that mix tokens without attention: recurrences and convolutions.

A mixer that runs on our kernels is given their offsets. Any other is causal, so it gets each document as a row of its
own, padded on the right. Documents of about one length share a call, which keeps the padding below half. The documents
reach a mixer as a keyword of each call, since checkpointing repeats a layer's call with its arguments and nothing else.
"""

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module, ModuleDict, ModuleList

from tilewright.core.checks import check_offsets, check_values
from tilewright.hf.adapters import layers_behind
from tilewright.hf.marks import Marks, current, may_read, restarts_of
from tilewright.hf.parts.deferred import Proxy, proxy_of
from tilewright.hf.source import asks_for_attention, names_in
from tilewright.hf.switch import has_hooks
from tilewright.runtime.torch_compat import tree_map, tree_map_only

NAME, KEYWORD = "recurrence or convolution", "tilewright_documents"
IN_PART = "tilewright has no kernel for its "
# These keywords describe a packed row, and mean nothing once its documents are rows of their own.
BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
HAS_STATE = re.compile(r"conv_state|conv1d_state|recurrent_state|linear_cache|causal_conv1d|ngram")
POOLS_KEYS = re.compile(r"compress|pool|block_size")  # An indexer pools keys if one of its sizes has such a name.
TAKES_OFFSETS = "prepare_compression_groups"  # With this function, it pools them within each document.
SHORTEST = 64  # documents up to this length share a call


class Documents:
    """Runs of the tokens of a `[B, T]` batch, counted through its rows."""

    def __init__(self, shape: tuple[int, int], starts: list[int], device: torch.device) -> None:
        self.shape, self.device = shape, device
        self.spans = list(zip(starts, [*starts[1:], shape[0] * shape[1]], strict=True))
        self._calls: dict[bool, tuple[list[Tensor], Tensor]] = {}

    @functools.cached_property
    def offsets(self) -> Tensor:
        return torch.tensor([0, *(end for _, end in self.spans)], dtype=torch.int32, device=self.device)

    def in_one_row(self) -> "Documents":
        return Documents((1, self.shape[0] * self.shape[1]), [start for start, _ in self.spans], self.device)

    def calls(self, at_once: bool) -> tuple[list[Tensor], Tensor]:
        """Returns the token in each place of each call's rows, and each token's place, counted through all calls."""
        if at_once not in self._calls:
            groups: dict[int, list[tuple[int, int]]] = {}
            for start, end in self.spans:
                size = 0 if at_once else (max(end - start, SHORTEST) - 1).bit_length()
                groups.setdefault(size, []).append((start, end))
            sources = []
            places = torch.empty(self.spans[-1][1], dtype=torch.long, device="cpu")
            filled = 0
            for group in groups.values():
                starts, ends = torch.tensor(group, device="cpu").T[..., None]
                tokens = starts + torch.arange(max(int((ends - starts).max()), 2), device="cpu")
                places[tokens[tokens < ends]] = filled + (tokens < ends).flatten().nonzero()[:, 0]
                sources.append(tokens.minimum(ends - 1).to(self.device))  # the padding repeats the last token
                filled += tokens.numel()
            self._calls[at_once] = sources, places.to(self.device)
        return self._calls[at_once]

    def gathered(self, x: Tensor, source: Tensor) -> Tensor:
        if x.shape[:2] not in (self.shape, (1, self.shape[1])):
            return x
        return x.expand(*self.shape, *x.shape[2:]).flatten(0, 1)[source.to(x.device)]


def documents_of(model: str, tokens: Tensor, marks: Marks, padding: Tensor | None) -> Documents | None:
    """`None` if each row is one document."""
    batch, length = tokens.shape[:2]
    real = None if padding is None else padding[:, -length:].bool()
    if length < 2:
        return None
    if (offsets := marks.cu_seq_lens_q) is not None:
        if may_read(offsets):
            check_offsets("cu_seq_lens_q", offsets.cpu(), batch * length)
        starts = offsets.new_zeros(batch * length + 1, dtype=torch.bool).index_fill(0, offsets.long(), True)
        cuts = starts[:-1].view(batch, length)[:, 1:]
    elif marks.position_ids is not None and marks.position_ids.shape[1] == length:
        cuts = restarts_of(marks.position_ids, real).expand(batch, -1)[:, 1:]
    else:
        return None
    if not may_read(cuts):
        check_values(~cuts, f"{model} keeps packed documents apart only outside torch.compile and CUDA graphs")
        return None
    firsts = F.pad(cuts, (1, 0), value=True).flatten().nonzero()[:, 0].tolist()
    return Documents((batch, length), firsts, tokens.device) if len(firsts) > batch else None


@dataclass(frozen=True)
class Carrier:
    """A module on the way from a layer to its mixers. It hands the documents on, whatever its own code passes."""

    children: tuple[str, ...]

    relies_on = "nothing"

    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        return carrying(type(module).forward, module, self.children, args, kwargs)

    def why_not(self, module: Any, /) -> str | None:
        return None

    def renewed(self, module: Any, /) -> "Carrier":
        return self


def carrying(
    forward: Callable[..., Any],
    module: Module,
    children: tuple[str, ...],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    if (documents := kwargs.get(KEYWORD)) is None:
        return forward(module, *args, **kwargs)
    told = {name: _Told(getattr(module, name), {"_documents": documents}) for name in children}
    return forward(proxy_of(module, told), *args, **{name: x for name, x in kwargs.items() if name != KEYWORD})


class _Told(Proxy):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._module(*args, **kwargs, **{KEYWORD: self._documents})


@dataclass(frozen=True)
class Mixer(Carrier):
    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        return by_document(type(module).forward, module, args, kwargs)

    def why_not(self, module: Any, /) -> str | None:
        return "tilewright has no kernel for it"


def without_boundaries(keywords: dict[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in keywords.items() if name != KEYWORD and name not in BOUNDARIES}


def by_document(forward: Callable[..., Any], module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls a mixer's `forward` with each document as a row."""
    if (documents := kwargs.get(KEYWORD)) is None:
        if current.is_packed:
            raise ValueError(f"{type(module).__name__} is not told of the packed documents: give each its own row")
        return forward(module, *args, **kwargs)
    # ZeRO-3 and FSDP gather a child's weights in its hooks, which must then run equally often on every rank.
    sources, places = documents.calls(any(has_hooks(x) for x in module.modules() if x is not module))
    given = (args, without_boundaries(kwargs))
    results = []
    for source in sources:
        rows, keywords = tree_map_only(Tensor, lambda x: documents.gathered(x, source), given)  # noqa: B023
        results.append(forward(module, *rows, **keywords))

    def in_place(*parts: Any) -> Tensor | None:
        """What has no value for each token, such as a last state, is dropped."""
        if not all(isinstance(x, Tensor) and x.shape[:2] == y.shape for x, y in zip(parts, sources, strict=True)):
            return None
        return torch.cat([x.flatten(0, 1) for x in parts])[places.to(parts[0].device)].unflatten(0, documents.shape)

    return tree_map(in_place, *results)


def _mixes(module: Module) -> bool:
    if any(isinstance(x, (torch.nn.Conv1d, torch.nn.RNNBase)) for x in module.children()):
        return not isinstance(module, (ModuleList, torch.nn.Sequential))
    if "Indexer" in type(module).__name__:
        if TAKES_OFFSETS in names_in(type(module)):
            return False
        return any(POOLS_KEYS.search(name) and type(x) is int and x > 1 for name, x in vars(module).items())
    return any(map(HAS_STATE.search, names_in(type(module))))


def find(module: Module, in_layer: bool = False) -> list[Module]:
    """The outermost mixers in a model's own layers."""
    found = []
    for child in module.children():
        if in_layer and _mixes(child):
            found.append(child)
        elif not hasattr(type(child), "loss_function"):
            found += find(child, in_layer or isinstance(module, ModuleList))
    return found


def carriers(module: Module, mixers: list[Module], in_layer: bool = False) -> Iterator[tuple[Module, Carrier]]:
    leading = {name: x for name, x in module.named_children() if any(y in mixers for y in x.modules())}
    hands_keywords_on = layers_behind(module) != [module]
    if in_layer and not isinstance(module, (ModuleList, ModuleDict)) and not hands_keywords_on:
        yield module, Carrier(tuple(leading))
    for child in (x for x in leading.values() if x not in mixers):
        yield from carriers(child, mixers, in_layer or isinstance(module, ModuleList))


def why_not(module: Module) -> str | None:
    """Why it cannot be given the documents as rows."""
    name = type(module).__name__
    if "Indexer" in name:
        return f"its {name} chooses among blocks of keys, which may span two documents"
    if any(asks_for_attention(type(x)) for x in module.modules()):
        return f"its {name} mixes tokens both with attention and without"
    return None
