"""Attention over a sequence that is split across ranks, and experts that are, on `torch.distributed`.

Every rank of the group makes the same calls in the same order. Gradients are those of the sum of the ranks' losses.
"""

from tilewright.distributed.experts import moe
from tilewright.distributed.sequence import attention
from tilewright.distributed.sharding import shard, unshard

__all__ = ["attention", "moe", "shard", "unshard"]
