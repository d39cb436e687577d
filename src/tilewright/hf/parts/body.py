"""The model that holds a decoder's layers. Only it always sees the `position_ids`, and so where documents start."""

import contextlib
import inspect
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tilewright.hf import names, padding
from tilewright.hf.adoption import adopt
from tilewright.hf.blocks import checkpointing
from tilewright.hf.compaction import CannotShare, SharedKeys
from tilewright.hf.findings import checked_once, remembered
from tilewright.hf.marks import Marks, current, is_vouched_for, marked, warn_of_cuts
from tilewright.hf.parts import block, mixer, recurrent
from tilewright.hf.source import asks_for_attention, mentions
from tilewright.hf.switch import current_call, note, part_of, stock, warn, why_bypassed, why_out_of_reach
from tilewright.runtime.torch_compat import tree_map_only, within_compiled_call

NO_EFFECT = "tw.hf.enable's logits=False has no effect in this call"
CACHES = ("past_key_values", "cache", "cache_params")  # Models take their cache under one of these names.


class _Head(threading.local):
    def __init__(self) -> None:
        self.is_running = False  # whether this thread is inside a model that has `logits=False`


_head = _Head()


@contextlib.contextmanager
def within_head() -> Iterator[None]:
    outer, _head.is_running = _head.is_running, True
    try:
        yield
    finally:
        _head.is_running = outer


@dataclass(frozen=True)
class Body:
    parameters: tuple[str, ...]  # The names of its `forward`'s parameters, in their order.
    has_mixers: bool
    refusal: str | None  # why it cannot keep documents apart
    under_head: bool  # whether it is the base of a model that has `logits=False`
    has_indexer: bool  # Whether it has an indexer that knows of documents only by their offsets into a single row.
    shares_prefixes: bool = False
    adopts: bool = False  # Whether it switches the adapters that are put into it later.

    relies_on = "nothing"

    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.under_head and module.training and torch.is_grad_enabled() and not _head.is_running:
            warn(module, "logits", f"{NO_EFFECT}: the base model is called by code that has a loss of its own")
        for layer in block.layers_of(module) if getattr(module, "gradient_checkpointing", False) else ():
            checkpointing.take_over(layer)
        if self.adopts and not within_compiled_call():
            remembered(module, "has adopted", lambda: adopt(module))
        if not torch.compiler.is_compiling():
            current_call.has_cache = any([kwargs.get(name) is not None for name in CACHES])
        with checked_once(module):
            if torch.compiler.is_compiling() or len(args) > len(self.parameters):
                return self._marking(module, args, kwargs)
            if current.config is module.config and current.marks is not None and current.marks.shared is not None:
                return stock(module, *args, **kwargs)  # The multimodal model around it shares prefixes.
            try:
                return self._compacting(module, args, kwargs, self.shares_prefixes)
            except CannotShare as reason:
                note(module, str(reason))
            return self._compacting(module, args, kwargs, shares=False)

    def _compacting(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], shares: bool) -> Any:
        given = dict(zip(self.parameters, args, strict=False)) | kwargs
        instead, row = padding.compacted(module, given, shares)
        if row is not None:
            return row.scattered(self._marking(module, (), instead, row.keys))
        return self._marking(module, args, kwargs) if instead is given else self._marking(module, (), instead)

    def _marking(
        self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], shared: SharedKeys | None = None
    ) -> Any:
        given = dict(zip(self.parameters, args, strict=False)) | kwargs
        if (marks := _marks_of(module.config, given)) is None:
            return stock(module, *args, **kwargs)
        # A model shares prefixes only if none of its layers uses an indexer.
        needs_documents = self.has_mixers or (self.has_indexer and shared is None)
        documents = self._documents(module, marks, given) if needs_documents else None
        if documents is not None and self.has_indexer:
            told = {mixer.KEYWORD: documents.in_one_row()} if self.has_mixers else {}
            return _as_one_row(module, given | {"use_cache": False} | told, documents)
        if documents is not None:
            args = args[len(self.parameters) :]
            kwargs = given | {"use_cache": False, mixer.KEYWORD: documents}
        elif self.has_mixers and marks.cu_seq_lens_q is not None:  # Each row is one document, as mixers take it to be.
            kwargs = mixer.without_boundaries(kwargs)
        with marked(module.config.get_text_config(), marks._replace(shared=shared), documents is not None):
            return stock(module, *args, **kwargs)

    def _documents(self, module: Any, marks: Marks, given: dict[str, Any]) -> "mixer.Documents | None":
        name = type(module).__name__
        tokens = given.get("input_ids")
        tokens = given.get("inputs_embeds") if tokens is None else tokens
        has_cache, mask = any([given.get(x) is not None for x in CACHES]), given.get("attention_mask")
        if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2):
            mask = None
            marks = marks._replace(position_ids=None) if has_cache else marks
        if tokens is None or (documents := mixer.documents_of(name, tokens, marks, mask)) is None:
            return None
        refusal = self.refusal or remembered(module, "misses mixers", lambda: _why_not_told(module))
        cause = refusal or (has_cache and "it was given a cache, which has one state for each row")
        if self.has_indexer and mask is not None and (mask.int().diff() > 0).any():
            cause = cause or "its indexer takes no padding before them"
        if cause:
            raise ValueError(f"{name} cannot keep packed documents apart, because {cause}: give each a row of its own")
        if marks.cu_seq_lens_q is None:
            warn_of_cuts(module.config.get_text_config())
        return documents

    def why_not(self, module: Any, /) -> str | None:
        return None

    def renewed(self, module: Any, /) -> "Body":
        return self


def _why_not_told(model: Module) -> str:
    """Why word of the documents may not reach a mixer, since `enable` switched it, or else nothing."""
    missed = (x for x in mixer.find(model) if part_of(x) is not None and why_bypassed(x))
    return next((f"the forward of its {type(x).__name__} was replaced" for x in missed), "")


def _as_one_row(module: Any, given: dict[str, Any], documents: mixer.Documents) -> Any:
    (batch, length), spans = documents.shape, documents.spans
    row = tree_map_only(Tensor, lambda x: documents.gathered(x, torch.arange(batch * length)[None]), given)
    if isinstance(positions := given.get("position_ids"), Tensor) and positions.ndim == 3:  # Images have several.
        row["position_ids"] = positions.expand(-1, batch, -1).flatten(1)[:, None]
    row |= dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), documents.offsets) | {"attention_mask": None}
    row |= dict.fromkeys(("max_length_q", "max_length_k"), max(end - start for start, end in spans))

    def in_rows(x: Tensor) -> Tensor:
        return x.reshape(batch, length, *x.shape[2:]) if x.shape[:2] == (1, batch * length) else x

    return tree_map_only(Tensor, in_rows, stock(module, **row))


def _marks_of(config: Any, given: dict[str, Any]) -> Marks | None:
    """Finds what marks the documents in a model's arguments.

    Where a token has several positions, as with images, only a document's first has all of them at 0.
    """
    name = config._attn_implementation
    positions = given.get("position_ids")
    if name not in (names.NAME, names.WITHOUT_PACKING) or "read_index" in given:
        return None
    if name != names.NAME or not getattr(config, "is_causal", True) or not isinstance(positions, Tensor):
        positions = None
    elif positions.ndim != 2:
        positions = positions.amax(0) if positions.ndim == 3 else positions[None]
    if positions is None and given.get("cu_seq_lens_q") is None:
        return Marks(None, None, None) if is_vouched_for(given.get("attention_mask")) else None
    return Marks(positions, given.get("cu_seq_lens_q"), given.get("cu_seq_lens_k"))


def own_modules(module: Module) -> Iterator[Module]:
    """Its descendants, except those in a Transformers model of their own, such as a vision tower."""
    for child in module.children():
        if not hasattr(type(child), "loss_function"):
            yield child
            yield from own_modules(child)


def recognise(model: Module, under_head: bool, shares_prefixes: bool = False, adopts: bool = False) -> Body | None:
    """Returns the part of a Transformers model that has causal attention inside, or only recurrences."""
    parameters = inspect.signature(type(model).forward).parameters.values()
    named = tuple(x.name for x in parameters if x.kind == x.POSITIONAL_OR_KEYWORD)[1:]
    is_causal = any(asks_for_attention(type(x)) and getattr(x, "is_causal", True) for x in model.modules())
    is_causal = is_causal or recurrent.takes_attentions_place(model)
    if not under_head and (not is_causal or (model.get_output_embeddings() is not None and not _holds_layers(model))):  # type: ignore[operator]
        return None
    found = mixer.find(model) if is_causal else []
    on_the_way = [module for module, _ in mixer.carriers(model, found)]
    replaced = (
        f"the forward of its {type(x).__name__} was replaced" for x in found + on_the_way if why_out_of_reach(x)
    )
    refusal = next(filter(None, [*map(mixer.why_not, found), *replaced]), None)
    has_indexer = mentions(type(model).forward, "create_compression_mask")
    return Body(named, bool(found), refusal, under_head, has_indexer, shares_prefixes, adopts)


def _holds_layers(model: Module) -> bool:
    return any(asks_for_attention(type(x)) for x in own_modules(model))
