"""What is worked out from a layout is never stale, and is safe wherever the layout is first used."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import tilewright as tw
from tests.support import DEVICE, gradients, identical, randn, relative_error
from tests.support.process import run_python
from tilewright.compat.deepspeed import FixedSparsityConfig, SparseSelfAttention

pytestmark = pytest.mark.oldest
EYE = torch.eye(2, dtype=torch.bool, device=DEVICE)


def is_right(values, a, keep, block=16):
    return relative_error(values, tw.BlockLayout(keep, block).pack(a.float() @ a.float().mT)) < 2**-7


@pytest.mark.slow
def test_two_layouts_made_in_one_compiled_function():
    def both(a):
        eye = torch.eye(2, device=a.device)
        return tw.sparse.sdd(a, a.mT, tw.BlockLayout(eye, 16)), tw.sparse.sdd(a, a.mT, tw.BlockLayout(1 - eye, 16))

    a = randn(1, 1, 32, 16)
    with tw.backend("portable"):
        first, second = torch.compile(both, fullgraph=True)(a)
    assert is_right(first, a, EYE) and is_right(second, a, ~EYE)


@pytest.mark.parametrize("home", sorted({"cpu", DEVICE.type}))
def test_a_layout_follows_a_write_to_its_keep(home, backend):
    layout, a = tw.BlockLayout(EYE.to(home), 64), randn(1, 1, 128, 16)
    for keep in (EYE, ~EYE, EYE | EYE[:1]):
        layout.keep.copy_(keep)
        assert is_right(tw.sparse.sdd(a, a.mT, layout), a, keep, 64) and layout.nnz == keep.sum()
        assert torch.equal(tw.attention(a, a, a, layout=layout), tw.attention(a, a, a, layout=tw.BlockLayout(keep, 64)))


def test_compiled_code_follows_a_write_or_refuses():
    layout, a = tw.BlockLayout(EYE.cpu(), 16), randn(1, 1, 32, 16).cpu()
    compiled = torch.compile(lambda a: tw.sparse.sdd(a, a.mT, layout), fullgraph=True, backend="aot_eager")
    compiled(a)
    layout.keep.copy_(~EYE)
    assert is_right(compiled(a), a, ~EYE.cpu())
    layout.keep.fill_(True)
    with pytest.raises(ValueError, match="compiled for a layout of 2 blocks"):
        compiled(a)


def test_tables_made_anew_serve_a_skewed_layout(kernels):
    layout = tw.sparse.patterns.longformer(64 * 12, 64, window=1, device=DEVICE)
    values, b = randn(1, layout.nnz, 64, 64, grad=True), randn(1, 1, 64 * 12, 16, grad=True)
    compiled = torch.compile(tw.sparse.dsd, fullgraph=True, backend="aot_eager")
    found, expected = ((out := f(values, layout, b), *gradients(out, values, b)) for f in (compiled, tw.sparse.dsd))
    assert max(map(relative_error, found, expected)) < 2**-8


@pytest.mark.parametrize("made_inside", [False, True])
def test_a_layout_first_used_under_inference_mode_trains(made_inside, backend):
    q = randn(1, 1, 128, 16, grad=True)

    def both(layout):
        return tw.attention(q, q, q, layout=layout) + tw.sparse.dsd(tw.sparse.sdd(q, q.mT, layout), layout, q)

    with torch.inference_mode(made_inside):
        layout = tw.BlockLayout(torch.eye(2), 64)
    with torch.inference_mode():
        both(layout)
    assert torch.equal(*(gradients(both(x), q)[0] for x in (layout, tw.BlockLayout(torch.eye(2), 64))))


def test_deepspeeds_module_first_used_under_inference_mode_trains():
    module, q = SparseSelfAttention(FixedSparsityConfig(num_heads=2), max_seq_length=64), randn(1, 2, 64, 16, grad=True)
    with torch.inference_mode():
        expected = module(q, q, q)
    out = module(q, q, q)
    assert torch.equal(out, expected) and gradients(out, q)[0].any()


@pytest.mark.gpu
@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_a_new_layout_on_two_streams_at_once(home, kernels):
    keep, a = torch.rand(8, 8, device=DEVICE) < 0.5, randn(1, 1, 512, 64)
    layout, results = tw.BlockLayout(keep.to(home), 64), []
    assert layout.nnz and torch.cuda.synchronize() is None
    for delay in (10**8, 0):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(delay)
            results.append(tw.sparse.sdd(a, a.mT, layout))
    torch.cuda.synchronize()
    assert all(is_right(result, a, keep, 64) for result in results)


@pytest.mark.gpu
def test_the_products_under_reduce_overhead():
    def chain(q, layout):
        return tw.sparse.dsd(tw.sparse.softmax(tw.sparse.sdd(q, q.mT, layout), layout, scale=0.1), layout, q)

    compiled = torch.compile(chain, mode="reduce-overhead", fullgraph=True)
    for keep in (EYE, EYE, ~EYE, EYE, ~EYE):
        layout, q = tw.BlockLayout(keep, 64), randn(1, 1, 128, 64, grad=True)
        assert layout.nnz == 2
        found, expected = ((out := f(q, layout), *gradients(out, q)) for f in (compiled, chain))
        assert max(map(relative_error, found, expected)) < 2**-7


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bool", "uint8"])
def test_a_large_keep_takes_at_most_twice_its_memory(dtype):
    code = f"""
import resource, torch, tilewright as tw
keep = torch.ones(2**14, 2**14, dtype=torch.{dtype})
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
assert tw.BlockLayout(keep, 16).nnz == 2**28
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 2**18)
"""
    done = run_python("-c", code)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) <= 2


@pytest.mark.parametrize("home", sorted({"cpu", DEVICE.type}))
def test_a_layout_may_first_be_used_under_selective_checkpointing(backend, home):
    layout, inputs = tw.BlockLayout(EYE.to(home), 64), [randn(1, 1, 128, 128, grad=True) for _ in range(2)]

    def layer(a, b):
        return tw.sparse.sdd(a, b, layout) * a.count_nonzero()

    saving_all = partial(create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.MUST_SAVE)
    first = gradients(checkpoint(layer, *inputs, use_reentrant=False, context_fn=saving_all), *inputs)
    assert identical(first, gradients(layer(*inputs), *inputs))
