"""Which calls of a decoder may leave out their padding, and compute a shared prefix once. `compaction` does both.

Such a batch becomes one row of packed documents, so that every part of the model gains, whether it is a block or not.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from tilewright.hf import compaction
from tilewright.hf.by_token import decoder_of, why_not_by_token, why_not_shared
from tilewright.hf.compaction import Row
from tilewright.hf.findings import remembered, runs_only_libraries_code
from tilewright.hf.marks import is_vouched_for, may_read, no_padding, restarts_of, vouched_for
from tilewright.hf.switch import MANAGERS, current_call, note
from tilewright.runtime.integers import round_up
from tilewright.runtime.readback import Readback

IGNORED = -100
PER_TOKEN = ("use_cache", "output_hidden_states", "output_attentions", "output_router_logits")
BARE = {"input_ids", "labels", "num_items_in_batch", "return_dict"}
# A multimodal model takes these, and turns them into embeddings and positions for its language model.
IMAGES = {"pixel_values", "pixel_values_videos", "image_grid_thw", "video_grid_thw", "second_per_grid_ts"}
IMAGES |= {"image_sizes", "mm_token_type_ids"}
# A call with only these arguments returns nothing for each token.
UNDERSTOOD = {*BARE, *IMAGES, "attention_mask", "inputs_embeds"}
# Qwen3-VL adds more of an image's features to some layers' results, at the tokens that a mask picks.
VISUAL, FEATURES = "visual_pos_masks", "deepstack_visual_embeds"
EMBEDDED = {"inputs_embeds", VISUAL, FEATURES}
# A base model's call with only these arguments can be compacted and have its results scattered back.
SCATTERED = {*BARE, "attention_mask", "position_ids", "shift_labels", "output_hidden_states", "output_router_logits"}
SCATTERED |= {"vision_feature_layer", "vision_feature_select_strategy"}  # These mean nothing without an image.
FEWEST_SKIPPED = 0.02  # Gathering the loss's rows pays if it skips this share of them.


class Labelled:
    """Counts a call's labels as it begins. The loss reads the count much later, and so does not wait for the GPU."""

    def __init__(self, labels: Tensor) -> None:
        self.labels = labels
        self._count = Readback((labels != IGNORED).sum())

    def counts(self, labels: Tensor) -> bool:
        """Whether these are the call's labels, as they are or flattened."""
        return labels is self.labels or (labels._base is self.labels and labels.is_set_to(self.labels.flatten()))

    def rows(self, target: Tensor) -> Tensor | None:
        """The places that have a label, and a few others, if the loss had better compute only those."""
        count = round_up(int(self._count.on_host()), compaction.GRAIN)
        if not 0 < count <= (1 - FEWEST_SKIPPED) * target.numel():
            return None
        return (target.flatten() == IGNORED).argsort(stable=True)[:count]


class _Reader(threading.local):
    def __init__(self) -> None:
        self.base: Module | None = None
        self.read: Callable[[], Tensor | None] | None = None


_reader = _Reader()


@contextlib.contextmanager
def reading_only(base: Module, read: Callable[[], Tensor | None] | None) -> Iterator[None]:
    """Declares that the caller of this base model reads only some tokens' results, or with `None` any of them.

    Only a call that could leave tokens out asks which.
    """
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
    """Whether this call of a model with `logits=False` lets nothing but its loss be seen."""
    if torch.compiler.is_compiling() or _unknown(given, UNDERSTOOD) or any(_asked(model, given, x) for x in PER_TOKEN):
        return False
    return remembered(model, "is unobserved", lambda: runs_only_libraries_code(model, *MANAGERS))


def without_marks(model: Any, given: dict[str, Any]) -> dict[str, Any] | None:
    """Gives a call that has neither a mask nor positions a form for which the host reads no values, if it can."""
    tokens = given.get("input_ids")
    if type(tokens) is not Tensor or tokens.ndim != 2 or not may_read(tokens) or why_not_by_token(model.base_model):
        return None
    is_bare = all([name in BARE or name in PER_TOKEN or x is None for name, x in given.items()])
    return given | {"attention_mask": no_padding(tokens)} if is_bare else None


def compacted(base: Any, given: dict[str, Any], shares: bool) -> tuple[dict[str, Any], Row | None]:
    """Compacts a call of a base model.

    It returns the arguments to use instead, and what brings its results back, if need be.
    """
    tokens, mask, positions = _tokens_of(given), given.get("attention_mask"), given.get("position_ids")
    mask = None if is_vouched_for(mask) else mask
    # With images, a multimodal model leaves this to its language model.
    outer = _reader.base if _reader.read and decoder_of(_reader.base) is base else base
    read = _reader.read() if _reader.base is outer and _reader.read and (shares or mask is not None) else None
    if not shares and read is None:
        return given, None
    reason = _why_not_call(base, given, mask, read) or why_not_by_token(outer)
    if shares:
        note(base, not_shared := reason or _why_not_same(given) or why_not_shared(base))
        shares = not not_shared
    if reason or not (shares or read is not None):
        return given, None
    if read is not None and given.get(VISUAL) is not None:  # Each of the features must keep its token.
        read = read | given[VISUAL]
    mask = None if mask is None else mask.bool()  # A mask in half precision would round the ids in `stack`.
    wanted = tokens if shares else None, mask, _highest(positions), read
    on_host = iter(torch.stack([x.expand(tokens.shape) for x in wanted if x is not None]).cpu().numpy())
    ids, real, places, is_read = (None if x is None else next(on_host) for x in wanted)
    real, is_read = (np.ones(tokens.shape, bool) if x is None else x != 0 for x in (real, is_read))
    if places is not None and _marks_documents(torch.from_numpy(places), torch.from_numpy(real), mask is not None):
        return given, None
    # A trainer asks only its policy for the routers' logits. The reference rounds alike only on the same tokens.
    is_like_policy = current_call.is_scoring and hasattr(decoder_of(base).config, "output_router_logits")
    is_read = is_read | real if is_like_policy or _asked(base, given, "output_router_logits") else is_read
    identities = np.dstack([x for x in (ids, places) if x is not None]) if shares else None
    row = compaction.compacted(real, is_read, identities, tokens.device)
    if row is None:
        return given | {"attention_mask": no_padding(tokens)} if real.all() else given, None
    return given | _arguments_for(row, given), row


def _tokens_of(given: dict[str, Any]) -> Any:
    """The ids, or else a tensor of their shape that is on the embeddings' device."""
    embeddings = given.get("inputs_embeds")
    return embeddings[..., 0] if type(embeddings) is Tensor and embeddings.ndim == 3 else given.get("input_ids")


def _highest(positions: Any) -> Any:
    """With images a token has several positions, and only a document's first has all of them at 0."""
    return positions.amax(0) if type(positions) is Tensor and positions.ndim == 3 else positions


def _arguments_for(row: Row, given: dict[str, Any]) -> dict[str, Any]:
    """A base model's arguments for this row, where they differ from those for the batch."""
    positions = given.get("position_ids")
    found = {name: row.gathered(x) for name in ("input_ids", "inputs_embeds") if (x := given.get(name)) is not None}
    if given.get(VISUAL) is not None:
        found[VISUAL] = row.gathered(given[VISUAL]) & row.is_token()
    return found | {
        "attention_mask": no_padding(row.places),
        "position_ids": row.places % row.shape[1] if positions is None else row.gathered(positions, positions.ndim - 2),
        **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), vouched_for(row.offsets)),
        **dict.fromkeys(("max_length_q", "max_length_k"), row.longest),
    }


def _marks_documents(positions: Tensor, real: Tensor, has_mask: bool) -> bool:
    """Whether the positions mark packed documents.

    Without a mask, Transformers cuts a row wherever a position is not the next one.
    """
    return bool(restarts_of(positions, real).any() or (not has_mask and (positions.diff() != 1).any()))


def _unknown(given: dict[str, Any], known: set[str]) -> str | None:
    """The first other argument that asks for something. A `logits_to_keep` of 0 keeps all, as leaving it out does."""
    keeps_all = type(kept := given.get("logits_to_keep")) is int and kept == 0
    others = (name for name in given if name not in known and not (keeps_all and name == "logits_to_keep"))
    return next((name for name in others if given[name] is not None and given[name] is not False), None)


def _asked(model: Any, given: dict[str, Any], name: str) -> bool:
    decoder = decoder_of(model.base_model)
    if name == "use_cache" and decoder.training and getattr(decoder, "gradient_checkpointing", False):
        return False  # It then makes no cache.
    if given.get(name) is not None:
        return bool(given[name])
    return any([getattr(x.config, name, False) for x in (model, decoder)])


def _why_not_known(given: dict[str, Any], known: set[str]) -> str | None:
    return (name := _unknown(given, known | {"use_cache"})) and f"it was given {name}"


def _why_not_same(given: dict[str, Any]) -> str | None:
    """Why two tokens with the same id and position may yet differ."""
    has_several = (positions := given.get("position_ids")) is not None and positions.ndim == 3
    return "its tokens have several positions each" if has_several else _why_not_known(given, SCATTERED)


def _why_not_call(base: Any, given: dict[str, Any], mask: Any, read: Tensor | None) -> str | None:
    if _asked(base, given, "use_cache"):
        return "it keeps a cache: pass use_cache=False"
    # A multimodal model would look for its images' places among the embeddings.
    if reason := _why_not_known(given, SCATTERED | EMBEDDED if decoder_of(base) is base else SCATTERED):
        return reason
    if type(tokens := _tokens_of(given)) is not Tensor or tokens.ndim != 2 or not tokens.numel():
        return "it was not given a batch of tokens"
    shapes, positions = (tokens.shape, (1, tokens.shape[1])), given.get("position_ids")
    beside = [x for x in (mask, read, _highest(positions), given.get(VISUAL)) if x is not None]
    if not all(type(x) is Tensor and x.shape in shapes and x.device == tokens.device for x in beside):
        return "its mask or its positions are not like its tokens"
    if positions is not None and positions.is_floating_point():
        return "its positions are not integers"
    return None if may_read(tokens) else "it is being traced or captured"
