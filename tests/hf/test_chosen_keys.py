"""Models whose indexer chooses keys, or blocks, for each query."""

import types

import pytest
import torch

from tests.hf import tiny
from tests.support import DEVICE
from tilewright.hf.attention import attend
from tilewright.hf.masks import make_mask
from tilewright.verify.functions import plain_indexed

pytestmark = pytest.mark.oldest


@pytest.mark.parametrize("padding", ["none", "left", "right"])
def test_deepseek_v32_matches_eager(padding):
    ours, eager = tiny.pair("deepseek_v32")
    inputs, real = tiny.batch("deepseek_v32", padding)
    tiny.assert_same(tiny.run(ours, inputs, real), tiny.run(eager, inputs, real))


def test_packed_documents_stay_apart():
    ours, eager = tiny.pair("deepseek_v32", use_cache=False)
    offsets, positions = torch.tensor([0, 12, 20], device=DEVICE), torch.arange(20, device=DEVICE)[None] % 12
    inputs = {
        "input_ids": tiny.tokens(1),
        "position_ids": positions,
        "cu_seq_lens_q": offsets,
        "cu_seq_lens_k": offsets,
    }
    tiny.assert_same(tiny.run(ours, inputs), tiny.run(eager, inputs))
    alone = eager(tiny.tokens(1)[:, 12:]).logits
    torch.testing.assert_close(ours(**inputs).logits[:, 12:], alone, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("padded", [False, True])
def test_blocks_combine_with_the_mask(padded):
    q, k, v = (torch.randn(1, heads, 20, 16, device=DEVICE) for heads in (4, 2, 2))
    blocks, real = (
        torch.rand(1, 2, 20, 5, device=DEVICE).argsort()[..., :3],
        torch.arange(20, device=DEVICE)[None] >= 3 * padded,
    )
    layer = types.SimpleNamespace(indexer=types.SimpleNamespace(block_size=4))
    out, _ = attend(layer, q, k, v, make_mask(1, 20, 20, attention_mask=real, device=DEVICE), block_indices=blocks)
    expected = plain_indexed(q, k, v, blocks, 4, causal=True, bias=real.float().log()[:, None, None])
    torch.testing.assert_close(out.transpose(1, 2), expected)
