import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import randn, relative_error
from tilewright.core.target import Target
from tilewright.ops.gemm import schedule
from tilewright.ops.gemm.problem import Product
from tilewright.ops.gemm.schedule import Config, Split

H100 = Target(torch.device("meta"), "test", 90, 132, 227 * 1024)
CONFIGS = [Config(128, 256, 700), Config(128, 128, 600), Config(64, 64, 290)]


def choice(m, n, k, split_k=0):
    a, b, out = (torch.empty(1, 1, *shape, device="meta") for shape in ((m, k), (k, n), (m, n)))
    return schedule.choose(H100, Product(a, b, out, split_k=split_k), CONFIGS, 64)


@given(st.integers(0, 40), st.integers(0, 3000), st.integers(1, 300), st.integers(1, 140))
def test_every_split_covers_k_with_no_empty_part(split_k, steps, tiles, programs):
    for split in filter(None, schedule.splits(split_k, steps, tiles, programs)):
        last = steps - (split.parts - 1) * split.steps
        assert 0 < last <= split.steps
        assert (split.pieces - 1) * split.piece_steps < last <= split.pieces * split.piece_steps


def test_small_products_get_small_tiles_and_long_ones_a_split():
    assert choice(8192, 8192, 8192) == (CONFIGS[0], None)
    assert choice(256, 1024, 256) == (CONFIGS[2], None)
    assert choice(512, 512, 131072)[1].parts >= 8
    assert choice(512, 512, 131072, split_k=1)[1] is None
    assert choice(512, 512, 131072, split_k=5)[1].parts == 5


@pytest.mark.parametrize(("parts", "whole"), list(itertools.product((1, 2, 3), (1, 3))))
def test_a_last_part_in_pieces(kernels, monkeypatch, parts, whole):
    from tilewright.ops.gemm import candidates

    config = candidates.legal(kernels, torch.bfloat16)[-1]
    monkeypatch.setattr(schedule, "choose", lambda *_: (config, Split(parts, 4, whole, 3, 1)))
    a, b = randn(128, (4 * parts - 1) * 64 - 8), randn((4 * parts - 1) * 64 - 8, 128)
    assert relative_error(candidates.bind(kernels, config, a, b)(), a.double() @ b.double()) < 2**-8
