"""When a decoder may leave out its padding, and compute a shared prefix once. `compaction` does both.

Such a batch becomes one row of packed documents, so that every part of the model gains, whether it is a block or not.
"""

import contextlib
import re
import threading
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from tilewright.hf import compaction, names
from tilewright.hf.compaction import Row
from tilewright.hf.findings import remembered, runs_only_libraries_code
from tilewright.hf.marks import is_vouched_for, may_read, no_padding, restarts_of, vouched_for
from tilewright.hf.origin import why_not_stock
from tilewright.hf.parts import block, mixer, mlp, why_unproven
from tilewright.hf.parts.recurrent_block import RecurrentBlock
from tilewright.hf.switch import MANAGERS, current_part, has_hooks_beside, inner, note, part_of
from tilewright.hf.unchanged import inside
from tilewright.runtime.integers import round_up

IGNORED = -100
PER_TOKEN = ("use_cache", "output_hidden_states", "output_attentions", "output_router_logits")
UNDERSTOOD = {"input_ids", "attention_mask", "labels", "num_items_in_batch", "return_dict"}
BARE = {*UNDERSTOOD, *PER_TOKEN} - {"attention_mask"}
SCATTERED = {*UNDERSTOOD, "position_ids", "shift_labels", "output_hidden_states", "output_router_logits"}
FEWEST_SKIPPED = 0.02  # Gathering the loss's rows pays if it skips this share of them.
RANDOM = re.compile("drop|jitter|noise")  # A module whose setting of such a name is not 0 draws for each token.


class Labelled:
    """Counts a call's labels as it begins. The loss reads the count much later, and so does not wait for the GPU."""

    def __init__(self, labels: Tensor) -> None:
        self.labels = labels
        self._count = (labels != IGNORED).sum().to("cpu", non_blocking=labels.is_cuda)
        self._copied = torch.cuda.current_stream(labels.device).record_event() if labels.is_cuda else None

    def counts(self, labels: Tensor) -> bool:
        """Whether these are the call's labels, as they are or flattened."""
        return labels is self.labels or (labels._base is self.labels and labels.is_set_to(self.labels.flatten()))

    def rows(self, target: Tensor) -> Tensor | None:
        """The places that have a label, and a few others, if the loss had better compute only those."""
        if self._copied is not None:
            self._copied.synchronize()
        if not 0 < (count := round_up(int(self._count), compaction.GRAIN)) <= (1 - FEWEST_SKIPPED) * target.numel():
            return None
        return (target.flatten() == IGNORED).argsort(stable=True)[:count]


class _Reader(threading.local):
    def __init__(self) -> None:
        self.base: Module | None = None
        self.read: Tensor | None = None


_reader = _Reader()


@contextlib.contextmanager
def reading_only(base: Module, read: Tensor | None) -> Iterator[None]:
    """For a caller of this base model that reads the results of only some tokens, or with `None` of any."""
    outer, (_reader.base, _reader.read) = (_reader.base, _reader.read), (base, read)
    try:
        yield
    finally:
        _reader.base, _reader.read = outer


def predicting(labels: Any) -> Tensor | None:
    """The tokens whose next one has a label."""
    is_plain = type(labels) is Tensor and labels.ndim == 2 and may_read(labels)
    return F.pad(labels[:, 1:] != IGNORED, (0, 1)) if is_plain else None


def returns_only_its_loss(model: Any, given: dict[str, Any]) -> bool:
    """Of a call of a model with `logits=False`."""
    if torch.compiler.is_compiling() or _unknown(given, UNDERSTOOD) or any(_asked(model, given, x) for x in PER_TOKEN):
        return False
    return remembered(model, "is unobserved", lambda: runs_only_libraries_code(model, *MANAGERS))


def without_marks(model: Any, given: dict[str, Any]) -> dict[str, Any] | None:
    """For a call with neither a mask nor positions: the same, in a form for which the host reads no values."""
    tokens = given.get("input_ids")
    if type(tokens) is not Tensor or tokens.ndim != 2 or not may_read(tokens) or why_not_by_token(model.base_model):
        return None
    is_bare = all([name in BARE or x is None for name, x in given.items()])
    return given | {"attention_mask": no_padding(tokens)} if is_bare else None


def compacted(base: Any, given: dict[str, Any], shares: bool) -> tuple[dict[str, Any], Row | None]:
    """For a call of a base model: the arguments to use instead, and what brings its results back, if need be."""
    tokens, mask, positions = [given.get(name) for name in ("input_ids", "attention_mask", "position_ids")]
    mask, read = None if is_vouched_for(mask) else mask, _reader.read if _reader.base is base else None
    if not shares and (read is None or mask is None):
        return given, None
    reason = _why_not_call(base, given, mask, positions, read) or why_not_by_token(base)
    if shares:
        note(base, not_shared := reason or why_not_shared(base))
        shares = not not_shared
    if reason or not (shares or read is not None):
        return given, None
    assert tokens is not None
    mask = None if mask is None else mask.bool()  # A mask in half precision would round the ids in `stack`.
    each = [x.expand(tokens.shape) for x in (tokens, mask, positions, read) if x is not None]
    on_host = iter(torch.stack(each).cpu()[..., None])
    ids, real, places, is_read = (None if x is None else next(on_host) for x in (tokens, mask, positions, read))
    with torch.device("cpu"):
        everywhere = torch.ones(tokens.shape, dtype=torch.bool)
        real, is_read = (everywhere if x is None else x[..., 0] != 0 for x in (real, is_read))
        if places is not None and restarts_of(places[..., 0], real).any():
            return given, None
        is_read = is_read | real if _asked(base, given, "output_router_logits") else is_read
        identities = torch.cat([x for x in (ids, places) if x is not None], 2) if shares else None
        row = compaction.compacted(real, is_read, identities, tokens.device)
    if row is None:
        return given | {"attention_mask": no_padding(tokens)} if real.all() else given, None
    return given | {
        "input_ids": row.gathered(tokens),
        "attention_mask": no_padding(row.places),
        "position_ids": row.places % tokens.shape[1] if positions is None else row.gathered(positions),
        **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), vouched_for(row.offsets)),
        **dict.fromkeys(("max_length_q", "max_length_k"), row.longest),
    }, row


def _unknown(given: dict[str, Any], known: set[str]) -> str | None:
    return next((name for name, x in given.items() if name not in known and x is not None and x is not False), None)


def _asked(model: Any, given: dict[str, Any], name: str) -> bool:
    if name == "use_cache" and model.training and getattr(model.base_model, "gradient_checkpointing", False):
        return False  # It then makes no cache.
    return bool(getattr(model.config, name, False) if given.get(name) is None else given[name])


def _why_not_call(base: Any, given: dict[str, Any], *beside: Any) -> str | None:
    if _asked(base, given, "use_cache"):
        return "it keeps a cache: pass use_cache=False"
    if name := _unknown(given, SCATTERED | {"use_cache"}):
        return f"it was given {name}"
    if type(tokens := given.get("input_ids")) is not Tensor or tokens.ndim != 2 or not tokens.numel():
        return "it was not given a batch of input_ids"
    shapes = tokens.shape, (1, tokens.shape[1])
    if not all(x is None or (type(x) is Tensor and x.shape in shapes and x.device == tokens.device) for x in beside):
        return "its mask or its positions are not like its input_ids"
    if (positions := given.get("position_ids")) is not None and positions.is_floating_point():
        return "its positions are not integers"
    return None if may_read(tokens) else "it is being traced or captured"


def why_not_by_token(base: Any) -> str | None:
    """Why its layers may be more than causal attention and functions of single tokens, or a user's code could tell."""
    if part_of(base) is None or not hasattr(part_of(base), "has_mixers"):
        return "its attention is not tilewright's"
    if has_hooks_beside(base, *MANAGERS) or why_not_stock(base):
        return "it has hooks, or code that is not Transformers' own"
    if part_of(base).has_mixers and (reason := why_unproven(next(base.parameters()).device)):
        return reason
    return remembered(base, "is by token", lambda: _why_not_plain(base) or "") or None


def why_not_shared(base: Any) -> str | None:
    if getattr(part_of(base), "has_mixers", False):
        return f"it has a {mixer.NAME}, whose state is not forked"
    drops = why_not_by_token(base) or remembered(
        base, "draws", lambda: "it has dropout" * any(map(_draws, inside(base)))
    )
    return drops or None


def _draws(module: Module) -> bool:
    rates = (x for name, x in vars(module).items() if isinstance(x, float) and (name == "p" or RANDOM.search(name)))
    return module.training and any(rates)


def _why_not_plain(base: Any) -> str | None:
    mixers = mixer.find(base) if part_of(base).has_mixers else []
    if len(mixers) != sum(isinstance(current_part(x), RecurrentBlock) for x in block.layers_of(base)):
        return f"it has a {mixer.NAME} that is not in a block"
    if base.config._attn_implementation not in (names.NAME, names.WITHOUT_PACKING):
        return "its attention is not tilewright's"
    parts = [current_part(layer) for layer in block.layers_of(base)]
    is_causal = getattr(base.config, "is_causal", True) and not getattr(base.config, "attention_chunk_size", None)
    if not is_causal or not parts or not all(map(_is_causal_and_by_token, block.layers_of(base), parts)):
        return "its layers are not all blocks of causal attention"
    # Other positions than a rotation's may be counted from the mask.
    if sum(isinstance(x, torch.nn.Embedding) for x in inside(base)) != 1 or not any(x.largest.rotation for x in parts):
        return "its positions are not a rotation's"
    if any("dynamic" in x or "longrope" in x for x in _kinds_of_rotation(base)):
        return "its rotation's frequencies follow the largest position"
    return None if runs_only_libraries_code(base, *MANAGERS) else "it has hooks, or code that is not Transformers' own"


def _is_causal_and_by_token(layer: Module, part: object) -> bool:
    if not isinstance(part, block.Block):
        return False
    if not isinstance(part, RecurrentBlock) and not getattr(inner(layer, part.largest.attention), "is_causal", False):
        return False
    if (rest := part.largest.rest) is None:
        return part.largest.design.mlp is not None
    return isinstance(part_of(after := inner(layer, rest.branch.last)), mlp.MLP) or _routes(after)


def _routes(module: Module) -> bool:
    """PEFT's adapters wrap the experts."""
    return any(hasattr(getattr(x, "get_base_layer", lambda x=x: x)(), "_apply_gate") for x in module.children())


def _kinds_of_rotation(base: Module) -> list[str]:
    return [str(child.__dict__.get("rope_type", "")) for child in base.children()]
