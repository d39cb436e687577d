"""Makes a trainer's reference round as its policy does, so that the two agree exactly until the policy has learnt."""

import sys
from typing import Any

from torch.nn import Module

from tilewright.hf import names
from tilewright.hf.blocks.weights import is_adapted
from tilewright.hf.parts.block import Block
from tilewright.hf.switch import part_of
from tilewright.runtime.sources import digest

# TRL keeps scores on disk under the value of this attribute, which is a hash of the reference's weights.
CACHE_KEY = "_precompute_model_hash"


def follow_adapters(policy: Module, reference: Module) -> None:
    """On some GPUs a layer is a block only if it has adapters. The reference's layer then has to be one too."""
    layers = ([x for x in model.modules() if isinstance(part_of(x), Block)] for model in (policy, reference))
    for own, following in zip(*layers, strict=False):
        if is_adapted(own, part_of(own).largest.design):
            vars(following)[names.AS_ADAPTED] = True


def score_again(trainer: Any, settings: object = None) -> None:
    """Scores the datasets again, if their scores are from other kernels.

    With `precompute_ref_log_probs`, TRL scored its datasets as the trainer was built. Its own method now scores them on
    the kernels that these `settings` of `enable` choose, or with `None` on stock's.
    """
    if not isinstance(key := vars(trainer).get(CACHE_KEY), str):
        return
    weights = key.partition(" ")[0]
    wanted = weights if settings is None else f"{weights} {digest()} {trainer.args.device.type} {settings}"
    if key == wanted or not _still_has_reference(trainer, weights):
        return
    vars(trainer)[CACHE_KEY] = wanted
    try:
        train = _scored(trainer, trainer.train_dataset, "train", trainer.args.per_device_train_batch_size)
        held_out = _scored(trainer, trainer.eval_dataset, "eval", trainer.args.per_device_eval_batch_size)
    except BaseException:
        vars(trainer)[CACHE_KEY] = key
        raise
    trainer.train_dataset, trainer.eval_dataset = train, held_out


def _still_has_reference(trainer: Any, weights: str) -> bool:
    """Whether the reference still has the weights of this hash.

    Without a model of its own, the reference is the policy as it was. Sharded weights cannot be hashed.
    """
    hash_of = getattr(sys.modules.get("trl.trainer.utils"), "hash_module", None)
    if hash_of is None or trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        return False
    return bool(hash_of(trainer.ref_model or trainer.model) == weights)


def _scored(trainer: Any, dataset: Any, name: str, batch_size: int) -> Any:
    if isinstance(dataset, dict):
        return {name: _scored(trainer, x, name, batch_size) for name, x in dataset.items()}
    scores = [x for x in getattr(dataset, "column_names", None) or () if x.startswith("ref_") and x.endswith("_logps")]
    if not scores:
        return dataset
    batch_size = trainer.args.precompute_ref_batch_size or batch_size
    return trainer._precompute_ref_logps(dataset.remove_columns(scores), name, batch_size)
