"""The whole path with a group of one: over NCCL on the kernels where there is a GPU, and otherwise over gloo."""

import pytest
import torch
import torch.distributed as dist

import tilewright as tw
from tests.support import DEVICE, gradients, randn, relative_error


@pytest.fixture
def alone(tmp_path):
    dist.init_process_group(
        "nccl" if DEVICE.type == "cuda" else "gloo", f"file://{tmp_path}/store", world_size=1, rank=0
    )
    yield
    dist.destroy_process_group()


def assert_alike(found, expected, *inputs):
    """Within two roundings to bfloat16."""
    for x, y in zip((found, *gradients(found, *inputs)), (expected, *gradients(expected, *inputs)), strict=True):
        assert x.dtype == y.dtype and relative_error(x, y) <= 2**-7


@pytest.mark.parametrize("strategy", ["ring", "ulysses"])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (700, 0), "softcap": 9.0}], ids=str)
def test_attention(alone, strategy, options):
    length = 2048 if DEVICE.type == "cuda" else 64
    inputs = [randn(1, heads, length, 128, grad=True) for heads in (8, 2, 2)]
    shards = [tw.distributed.shard(x, 2, strategy=strategy) for x in inputs]
    out = tw.distributed.unshard(tw.distributed.attention(*shards, strategy=strategy, **options), 2, strategy=strategy)
    assert_alike(out, tw.attention(*inputs, **options), *inputs)


@pytest.mark.parametrize("tokens", [1, 300])
def test_moe(alone, tokens):
    x, *rest = (randn(*shape, grad=True) for shape in ((tokens, 64), (tokens, 2), (4, 128, 64), (4, 64, 64)))
    ids = torch.randint(4, (tokens, 2), device=DEVICE)
    assert_alike(tw.distributed.moe(x, ids, *rest), tw.moe(x, ids, *rest), x, *rest)
