"""Frameworks split a sequence among ranks by patching Transformers' own attention functions, which ours never calls.

Each rank would then attend to its own slice alone, so such a call is refused.
"""

import re
import sys

import torch
from transformers import modeling_flash_attention_utils
from transformers.integrations import flash_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from tilewright.hf.origin import function_of
from tilewright.runtime.torch_compat import constant_when_compiled

SPLITS = re.compile(r"ulysses|ring_?(flash|attn|attention)|sequence_?parallel", re.IGNORECASE)


@constant_when_compiled
def patch_that_splits() -> str | None:
    if not torch.distributed.is_available() or not torch.distributed.is_initialized():
        return None
    verl = sys.modules.get("verl.utils.ulysses")  # It leaves its patch in place where it splits nothing.
    if (verl.get_ulysses_sequence_parallel_world_size() if verl else torch.distributed.get_world_size()) == 1:
        return None
    functions = [x._flash_attention_forward for x in (flash_attention, modeling_flash_attention_utils)]
    functions += [ALL_ATTENTION_FUNCTIONS[name] for name in ("sdpa", "flash_attention_2")]
    codes = [getattr(function_of(x), "__code__", None) for x in functions]
    names = (
        f"{x.__module__}.{code.co_qualname}" for x, code in zip(map(function_of, functions), codes, strict=True) if code
    )
    return next(filter(SPLITS.search, names), None)


def refuse_split_sequences() -> None:
    if (patch := patch_that_splits()) is not None:
        raise ValueError(
            f"{patch} splits each sequence among the ranks, and tilewright's attention would see only this rank's "
            "slice: enable the model with attention=False, or turn sequence parallelism off"
        )
