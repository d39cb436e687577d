import pytest
import torch

from tests.support import DEVICE
from tilewright.ops.moe.routing import route


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize(
    ("tokens", "top_k", "experts"),
    [(1, 1, 1), (0, 2, 3), (64, 2, 5), (333, 3, 7), (3, 2, 300), (90, 4, 1024), (90, 4, 1025)],
)
def test_slots_are_sorted_by_expert_and_then_by_token(backend, tokens, top_k, experts, dtype):
    ids = torch.randint(-2, experts + 2, (top_k, tokens), device=DEVICE, dtype=dtype).T
    ids[:1, :1] = torch.iinfo(dtype).min
    keys = [x if 0 <= x < experts else experts for x in ids.flatten().tolist()]
    slots = sorted(range(len(keys)), key=keys.__getitem__)
    offsets, token_of_row, rows = route(ids, experts)
    assert offsets.tolist() == [sum(key < expert for key in keys) for expert in range(experts + 1)]
    assert token_of_row.tolist() == [slot // top_k for slot in slots]
    assert rows.shape == ids.shape and rows.flatten()[slots].tolist() == list(range(len(keys)))
