"""Leaves out the tokens on which the loss does not depend, in a call whose other results nobody can read.

Such a batch becomes one row of packed documents, so that every part of the model gains, whether it is a block or not.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from tilewright.hf import names
from tilewright.hf.findings import remembered, runs_only_libraries_code
from tilewright.hf.marks import may_read, no_padding, vouched_for
from tilewright.hf.parts import block, body, mlp
from tilewright.hf.switch import MANAGERS, current_part, inner, part_of
from tilewright.hf.unchanged import inside
from tilewright.runtime.integers import round_up

IGNORED = -100
PER_TOKEN = ("use_cache", "output_hidden_states", "output_attentions", "output_router_logits")
UNDERSTOOD = {"input_ids", "attention_mask", "labels", "num_items_in_batch", "return_dict"}
BARE = {*UNDERSTOOD, *PER_TOKEN} - {"attention_mask"}
GRAIN = 64  # Counts of tokens are rounded up to a multiple of this, so that they recur and find their launches ready.
FEWEST_SKIPPED = 0.02  # Gathering the loss's rows pays if it skips this share of them.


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
        if not 0 < (count := round_up(int(self._count), GRAIN)) <= (1 - FEWEST_SKIPPED) * target.numel():
            return None
        return (target.flatten() == IGNORED).argsort(stable=True)[:count]


def without_padding(model: Any, given: dict[str, Any]) -> dict[str, Any] | None:
    """The arguments of a call with the same loss and gradients, or `None` if this one has to stay as it is."""
    tokens, mask, labels = tensors = [given.get(name) for name in ("input_ids", "attention_mask", "labels")]
    if not all([type(x) is Tensor and x.ndim == 2 for x in tensors]) or not _returns_only_its_loss(model, given):  # noqa: C419
        return None
    assert tokens is not None and mask is not None and labels is not None
    if not tokens.shape == mask.shape == labels.shape or not tokens.device == mask.device == labels.device:
        return None
    if not tokens.numel() or not may_read(mask) or not can_skip(model):
        return None
    real, labelled = (x.clone() for x in torch.stack([mask != 0, labels != IGNORED]).cpu())
    labelled[:, 0] = False
    # A row is kept from its first real token to its last label. Padding inside that run has to stay where it is.
    seen = real.cumsum(1)
    kept = (seen > 0) & (labelled.flip(1).cumsum(1).flip(1) > 0)
    if not kept.any() or (kept & ~real).any() or (labelled & (seen <= 1)).any():
        return None
    lengths, places = kept.sum(1), kept.flatten().nonzero()[:, 0]
    # The filling is one more document. It repeats the first token, and has no label.
    count, filling = len(places), min(round_up(len(places), GRAIN), tokens.numel()) - len(places)
    lengths = F.pad(lengths, (0, 1), value=filling)
    positions = torch.cat([places % tokens.shape[1], torch.arange(filling)])
    unlabelled = F.pad(positions[:count] == 0, (0, filling), value=True)
    places = F.pad(places, (0, filling), value=int(places[0]))
    places, positions, unlabelled = torch.stack([places, positions, unlabelled]).to(tokens.device)[:, None]
    offsets = F.pad(lengths[lengths > 0].cumsum(0), (1, 0)).int().to(tokens.device)
    return given | {
        "input_ids": tokens.flatten()[places],
        "labels": labels.flatten()[places].masked_fill(unlabelled.bool(), IGNORED),
        "attention_mask": no_padding(places),
        "position_ids": positions,
        **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), vouched_for(offsets)),
        **dict.fromkeys(("max_length_q", "max_length_k"), int(lengths.max())),
    }


def without_marks(model: Any, given: dict[str, Any]) -> dict[str, Any] | None:
    """For a call with neither a mask nor positions: the same, in a form for which the host reads no values."""
    tokens = given.get("input_ids")
    if type(tokens) is not Tensor or tokens.ndim != 2 or not may_read(tokens) or not can_skip(model):
        return None
    is_bare = all([name in BARE or x is None for name, x in given.items()])  # noqa: C419
    return given | {"attention_mask": no_padding(tokens)} if is_bare else None


def can_skip(model: Any) -> bool:
    """For a model with `logits=False`: whether it lets a suitable batch lose its padding."""
    return remembered(model, "skips padding", lambda: _is_plain_decoder(model))


def _returns_only_its_loss(model: Any, given: dict[str, Any]) -> bool:
    if any([name not in UNDERSTOOD and x is not None and x is not False for name, x in given.items()]):  # noqa: C419
        return False
    asked = {name: getattr(model.config, name, False) if given.get(name) is None else given[name] for name in PER_TOKEN}
    if getattr(model.base_model, "gradient_checkpointing", False):  # It then makes no cache.
        del asked["use_cache"]
    return not any(asked.values())


def _is_plain_decoder(model: Any) -> bool:
    """Whether each layer is causal attention and a function of single tokens, and no user's code lies on the way."""
    base = model.base_model
    if not isinstance(part_of(base), body.Body) or not (layers := block.layers_of(base)):
        return False
    if base.config._attn_implementation not in (names.NAME, names.WITHOUT_PACKING):
        return False
    if not getattr(base.config, "is_causal", True) or getattr(base.config, "attention_chunk_size", None):
        return False
    parts = [current_part(layer) for layer in layers]
    if not all([_is_causal_and_by_token(*both) for both in zip(layers, parts, strict=True)]):  # noqa: C419
        return False
    embeddings = [x for x in inside(base) if isinstance(x, torch.nn.Embedding)]
    if len(embeddings) != 1 or not any([x.largest.rotation for x in parts]):  # noqa: C419
        return False  # Other positions than a rotation's may be counted from the mask.
    if any(["dynamic" in x or "longrope" in x for x in _kinds_of_rotation(base)]):  # noqa: C419
        return False  # Their frequencies follow the largest position, even if that is padding's.
    return runs_only_libraries_code(model, *MANAGERS)


def _is_causal_and_by_token(layer: Module, part: object) -> bool:
    if not isinstance(part, block.Block) or not getattr(inner(layer, part.largest.attention), "is_causal", False):
        return False
    if (rest := part.largest.rest) is None:
        return part.largest.design.mlp is not None
    return isinstance(part_of(after := inner(layer, rest.branch.last)), mlp.MLP) or _routes(after)


def _routes(module: Module) -> bool:
    return any([hasattr(child, "_apply_gate") for child in module.children()])  # noqa: C419


def _kinds_of_rotation(base: Module) -> list[str]:
    return [str(child.__dict__.get("rope_type", "")) for child in base.children()]
