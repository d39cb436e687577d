"""Values that users pass every day are read as they mean, or refused with the cause."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import tilewright as tw
from tests.support import DEVICE, randn
from tests.support.process import run_python
from tilewright.core.checks import allows_tf32

LAYOUT = tw.BlockLayout(torch.ones(2, 2), 16)


@pytest.mark.parametrize("kind", [np.int64, np.int32, np.uint8, torch.tensor])
def test_any_integer_serves(kind):
    q, values = randn(1, 2, 32, 16), randn(1, 4, 16, 16)
    calls = [
        lambda n: tw.attention(q, q, q, window=(n(16), n(0)), q_offset=n(3) if n is not torch.tensor else 3),
        lambda n: tw.compat.flash_attn.flash_attn_func(q, q, q, window_size=(n(1), n(0))),
        lambda n: tw.matmul(q, q.mT, split_k=n(2)),
        lambda n: tw.BlockLayout(torch.ones(2, 2), n(16)).unpack(values),
        lambda n: tw.sparse.patterns.bigbird(n(160), n(16), window=n(3), random=n(0), heads=n(2)).keep,
        lambda n: tw.sparse.patterns.longformer(n(160), n(16), global_at=(n(1), (n(4), n(6)))).keep,
        lambda n: tw.sparse.patterns.fixed(n(160), n(16), local=n(4), global_blocks=n(2)).keep,
        lambda n: tw.sparse.patterns.variable(n(160), n(16), local=(n(2), n(3))).keep,
    ]
    for call in calls:
        assert torch.equal(call(kind), call(int))
    with_offset = [tw.sparse.softmax(values, LAYOUT, causal=True, q_offset=x) for x in (np.int64(3), 3)]
    assert torch.equal(*with_offset)


def test_flash_attentions_window_as_a_tensor():
    q, attend = randn(1, 32, 2, 16), tw.compat.flash_attn.flash_attn_func
    assert torch.equal(attend(q, q, q, window_size=torch.tensor([16, -1])), attend(q, q, q, window_size=(16, -1)))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"q_offset": 2**31}, ValueError, r"between -2\^29 and 2\^29"),
        ({"q_offset": 1.5}, TypeError, "q_offset must be an integer, got float 1.5"),
        ({"scale": 1e39}, ValueError, "scale must be finite"),
    ],
)
def test_softmax_has_attentions_checks(options, error, message):
    x = randn(1, 4, 16, 16)
    for call in (lambda **more: tw.attention(x, x, x, **more), lambda **more: tw.sparse.softmax(x, LAYOUT, **more)):
        with pytest.raises(error, match=message):
            call(causal=True, **options)


def test_tf32_is_not_asked_of_rocm(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(fp32_precision="tf32"))
    assert allows_tf32(torch.float32)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert not allows_tf32(torch.float32)


def test_a_home_that_cannot_be_written_is_named(tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "home").write_text("a file, so that even root can make no folder in it")
    code = """
import os, torch, tilewright as tw
os.environ.pop("TRITON_CACHE_DIR", None)
from tests.support.absent_gpu import pretending
with pretending(90, None, None):
    tw.matmul(*torch.ones(2, 8, 8, dtype=torch.bfloat16))
"""
    done = run_python("-c", code, HOME=str(tmp_path / "home"), TRITON_INTERPRET="0", CUDA_VISIBLE_DEVICES="")
    assert f"cannot keep its kernels in {tmp_path}/home" in done.stderr and "set TRITON_CACHE_DIR" in done.stderr
    assert "do not build" not in done.stderr


@pytest.mark.oldest
@pytest.mark.parametrize("budget", [0, 0.5])
@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_recomputed_forward_pass_gets_the_first_seed(compiler, budget):
    def twice(q, v, w):
        return tw.attention(q, q, v, dropout=0.5), tw.attention(q, q, w, dropout=0.5)

    torch.compiler.reset()
    identity = torch.eye(64, device=DEVICE)[None, None]
    q, v, w = (x.requires_grad_() for x in (identity * 0, identity.clone(), identity.clone()))
    with torch._functorch.config.patch(activation_memory_budget=budget):
        first, second = torch.compile(twice, backend=compiler, fullgraph=True)(q, v, w)
        (first + second).backward(identity)
    assert torch.equal(v.grad.mT == 0, first == 0) and torch.equal(w.grad.mT == 0, second == 0)
    assert not torch.equal(first, second)
