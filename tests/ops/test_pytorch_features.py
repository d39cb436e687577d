"""Every operation under the parts of PyTorch that a training run wraps around it."""

import threading
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import tilewright as tw
from tests.support import DEVICE, identical, offsets_of, randn
from tests.support.calls import (
    CALLS,
    LOSSES,
    QUANTIZED,
    WITHOUT_PRODUCTS,
    Recorder,
    assert_fakes_are_true,
    both_passes,
    call_of,
    every_operation,
)

TRACING = ("test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic")


@every_operation
@pytest.mark.oldest
def test_opcheck(name):
    function, inputs = call_of(name)
    with Recorder() as forward:
        out = function(*inputs)
    with Recorder() as backward:
        out.sum().backward()
    assert forward.calls and backward.calls
    schema = () if name in QUANTIZED else ("test_schema",)  # PyTorch's test of it cannot compare FP8 tensors
    for operation, args in forward.calls:
        leaves = [x.detach().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in args]
        torch.library.opcheck(operation, leaves, test_utils=(*schema, *TRACING))
    for operation, args in backward.calls:
        detached = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, args)
        torch.library.opcheck(operation, detached, test_utils=(*schema, "test_faketensor"))


@every_operation
def test_fake_results_have_the_real_shapes_and_strides(name, backend):
    function, inputs = call_of(name)
    with Recorder() as recorder:
        function(*inputs).sum().backward()
    assert_fakes_are_true(recorder.calls)


@pytest.mark.parametrize("name", [name for name in CALLS if name != "attention-functions"])  # they break a graph
@pytest.mark.oldest
def test_one_full_graph_serves_every_length(name):
    torch.compiler.reset()
    compiled = torch.compile(CALLS[name][0], fullgraph=True, dynamic=True, backend="aot_eager")
    first = 136 if name in QUANTIZED else 40  # PyTorch specializes on a single block of scales
    for n in (first, first + 16, first + 32):
        function, inputs = call_of(name, n)
        with torch.compiler.set_stance("default" if n == first else "fail_on_recompile"):
            assert identical(both_passes(compiled, inputs), both_passes(function, inputs))


@pytest.mark.slow
def test_inductor_compiles_a_block():
    moe, linear = tw.nn.MoE(64, 32, 8, 2, device=DEVICE), tw.nn.Linear(64, 64, device=DEVICE)

    def block(x):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            heads = linear(x)[:, None]
            return moe(tw.attention(heads, heads, heads, causal=True))[0]

    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True)
    for n in (24, 40, 56):
        x = randn(2, n, 64, dtype=torch.float32, grad=True)
        torch.testing.assert_close(both_passes(compiled, [x]), both_passes(block, [x]), rtol=2e-2, atol=2e-2)


@every_operation
@pytest.mark.oldest
def test_autocast_rounds_the_operands_and_keeps_the_gradients_types(name):
    function, inputs = call_of(name, dtype=torch.float32)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        out, *grads = both_passes(function, inputs)
    assert out.dtype == (torch.float32 if name in LOSSES + WITHOUT_PRODUCTS else torch.bfloat16)
    assert {grad.dtype for grad in grads} == {torch.float32}
    exact = function(*inputs)
    assert (out - exact).norm() < 0.03 * exact.float().norm()


@every_operation
@pytest.mark.parametrize("policy", [None, CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_RECOMPUTE])
@pytest.mark.oldest
def test_checkpointing_changes_no_bit(name, policy):
    function, inputs = call_of(name)
    selective = {"context_fn": partial(create_selective_checkpoint_contexts, lambda *_, **__: policy)} if policy else {}
    checkpointed = partial(checkpoint, function, use_reentrant=False, **selective)
    assert identical(both_passes(checkpointed, inputs), both_passes(function, inputs))


@every_operation
@pytest.mark.slow
def test_saved_tensors_may_come_back_from_an_offload(name, backend):
    """They come back at other addresses, apart from their neighbours, and without the padding of their rows."""
    function, inputs = call_of(name)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().contiguous().clone(), lambda x: x):
        offloaded = both_passes(function, inputs)
    # A float32 sum's order may follow the strides.
    torch.testing.assert_close(offloaded, both_passes(function, inputs), rtol=2**-7, atol=2**-7)


@every_operation
@pytest.mark.oldest
def test_a_second_derivative_raises(name):
    function, inputs = call_of(name)
    (grad,) = torch.autograd.grad(function(*inputs).sum(), inputs[0], create_graph=True)
    with pytest.raises(RuntimeError, match="differentiable only once"):
        grad.sum().backward()


@every_operation
@pytest.mark.oldest
def test_a_forward_mode_derivative_raises(name):
    function, inputs = call_of(name)
    first, *rest = (x.detach() for x in inputs)
    with pytest.raises(RuntimeError, match="no forward-mode derivative"):
        torch.func.jvp(lambda x: function(x, *rest), (first,), (first,))
    with forward_ad.dual_level():
        assert torch.equal(function(first, *rest), function(*inputs))
        with pytest.raises(RuntimeError, match="no forward-mode derivative"):
            function(forward_ad.make_dual(first, first), *rest)


@every_operation
@pytest.mark.oldest
def test_a_gradient_by_torch_func_raises(name):
    function, inputs = call_of(name)
    first, *rest = (x.detach() for x in inputs)
    with pytest.raises(RuntimeError, match=r"use torch\.autograd\.grad"):
        torch.func.grad(lambda x: function(x, *rest).sum())(first)


@every_operation
def test_each_gradient_alone_equals_it_among_the_others(name, backend):
    function, inputs = call_of(name)
    _, *together = both_passes(function, inputs)
    for i, expected in enumerate(together):
        alone = [x if j == i else x.detach() for j, x in enumerate(inputs)]
        assert torch.equal(both_passes(function, alone)[1], expected)


@every_operation
@pytest.mark.slow
def test_the_incoming_gradient_may_have_any_strides(name, backend):
    function, inputs = call_of(name)
    out, leaves = function(*inputs), [x for x in inputs if x.requires_grad]
    every_second = randn(2 * out.shape[0], *out.shape[1:])[::2]
    for grad in (randn(1).expand(out.shape), randn(*out.shape[::-1]).permute(*range(out.ndim)[::-1]), every_second):
        found, expected = (torch.autograd.grad(out, leaves, x, retain_graph=True) for x in (grad, grad.contiguous()))
        torch.testing.assert_close(
            found, expected, rtol=2**-7, atol=2**-7
        )  # a float32 sum's order may follow the strides


@every_operation
def test_inputs_are_not_changed(name, backend):
    function, inputs = call_of(name)
    before = [x.detach().clone() for x in inputs]
    both_passes(function, inputs)
    assert identical(inputs, before)


@every_operation
def test_a_tensor_on_another_device_is_named(name):
    function, (first, second, *rest) = call_of(name)
    with pytest.raises(ValueError, match="is on meta"):
        function(first, second.to("meta"), *rest)


@pytest.mark.parametrize("name", [name for name in CALLS if name not in QUANTIZED])
def test_gradcheck(name):
    function, inputs = call_of(name, 9, torch.float64)
    if name == "weight-grad":
        function = tw.grouped_weight_grad
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)


@pytest.mark.gpu
@every_operation
def test_a_cuda_graph_replays_with_new_data_and_offsets(name, kernels):
    function, inputs = call_of(name)
    grad = torch.randn_like(function(*inputs))

    def run():
        out = function(*inputs)
        return out.detach(), *torch.autograd.grad(out, [x for x in inputs if x.requires_grad], grad)

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        run()
    with torch.cuda.graph(graph, stream=side):
        captured = run()
    for sizes in ((1, 20, 3), (0, 0, 11)):
        for x, new in zip(inputs, call_of(name)[1], strict=True):
            x.detach().copy_(offsets_of(*sizes) if x.dtype == torch.int32 else new)
        graph.replay()
        assert identical(captured, run())


@pytest.mark.gpu
@every_operation
def test_1000_repeats_are_identical_while_another_stream_is_busy(name, kernels):
    function, inputs = call_of(name, 200)
    first, same = both_passes(function, inputs), torch.tensor(True, device=DEVICE)
    busy, side = randn(2048, 2048), torch.cuda.Stream()
    for _ in range(1000):
        with torch.cuda.stream(side):
            busy @ busy
        for x, y in zip(first, both_passes(function, inputs), strict=True):
            same &= (x == y).all()
    assert same


@pytest.mark.gpu
@every_operation
def test_a_new_thread_and_a_side_stream(name):
    function, inputs = call_of(name)
    expected, found = both_passes(function, inputs), []
    function, inputs = function, [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]  # new addresses
    torch.cuda.synchronize()

    def on_a_side_stream():
        function(*inputs)
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**7)
            late = [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
            found.extend(both_passes(function, late))
        torch.cuda.synchronize()

    thread = threading.Thread(target=on_a_side_stream)
    thread.start()
    thread.join()
    assert identical(found, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in CALLS if name != "attention-layout"])  # its n is a head size
def test_lengths_cause_no_recompilation(name):
    from tilewright.runtime.launch import binaries

    def run(lengths):
        for n in lengths:
            both_passes(*call_of(name, n))

    run((264, 265, 266, 268))  # whether 2, 4 or 8 divides a length decides its rows' alignment
    compiled = len(binaries)
    run(range(266, 320, 3))
    assert len(binaries) == compiled
