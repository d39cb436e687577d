import threading
import warnings
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from typer.testing import CliRunner

import tilewright as tw
from tests.support import DEVICE, randn
from tilewright.cli.main import app
from tilewright.core import backends, dispatch
from tilewright.runtime import target


def test_explain_names_the_backend_and_why_the_faster_ones_declined():
    x = torch.ones(4, 8)
    explanation = tw.explain(tw.linear, x, x)
    assert explanation.backend == "reference"
    assert list(explanation.declined) == ["hopper", "ampere", "portable"]
    assert str(explanation).startswith("backend: reference\nhopper declined: ")


def test_explain_gives_the_configuration_and_runs_nothing(kernels):
    a, out = randn(64, 64), torch.zeros(64, 64, device=DEVICE)
    explanation = tw.explain(tw.matmul, a, a, out=out)
    assert (explanation.backend, len(explanation.config["tile"])) == (kernels, 3)
    assert not out.any()


def test_explain_leaves_the_random_state_alone():
    q = torch.ones(1, 1, 4, 8)
    state = torch.get_rng_state()
    tw.explain(tw.attention, q, q, q, dropout=0.5)
    assert torch.equal(torch.get_rng_state(), state)


def test_explain_needs_one_of_our_operations():
    with pytest.raises(ValueError, match="called no tilewright operation"):
        tw.explain(torch.relu, torch.ones(1))


def test_a_forced_backend_that_cannot_serve_gives_its_reason():
    with tw.backend("hopper"), pytest.raises(ValueError, match=r"hopper backend cannot serve this call: .+"):
        tw.matmul(randn(4, 4, dtype=torch.float32), randn(4, 4, dtype=torch.float32))
    with (
        pytest.raises(ValueError, match="must be one of hopper, ampere, portable, reference, got 'cudnn'"),
        tw.backend("cudnn"),
    ):
        pass


def test_the_backward_pass_keeps_the_backend_after_the_block(kernels, monkeypatch):
    x, served = randn(8, 8, grad=True), []
    out, run = tw.linear(x, x), dispatch.Entry.__call__
    monkeypatch.setattr(dispatch.Entry, "__call__", lambda *call: served.append(call[2].backend) or run(*call))
    with tw.backend("reference"):
        out.sum().backward()
    assert served == [kernels]


def test_forcing_nests_and_stays_in_its_thread():
    seen = []
    with tw.backend("portable"):
        with tw.backend("reference"):
            pass
        thread = threading.Thread(target=lambda: seen.append(backends.forced_backend()))
        thread.start()
        thread.join()
        seen.append(backends.forced_backend())
    assert [*seen, backends.forced_backend()] == ["", "portable", ""]


def test_a_compiled_function_follows_the_forced_backend():
    compiled, x = torch.compile(tw.linear, fullgraph=True, backend="aot_eager"), torch.ones(4, 4)
    compiled(x, x)
    with tw.backend("hopper"), pytest.raises(ValueError, match="cannot serve"):
        compiled(x, x)


@pytest.fixture
def gluon_fails(monkeypatch):
    """On a pretended H100. Yields the kernels whose build was tried."""
    absent_gpu, tried = pytest.importorskip("tests.support.absent_gpu"), []
    with absent_gpu.planning_only(90):
        compile_kernel = absent_gpu.triton_compat.compile_kernel

        def failing(kernel, *rest):
            if ".hopper." in kernel.fn.__module__:
                tried.append(kernel)
                raise AttributeError("module 'tma' has no attribute 'async_load'")
            return compile_kernel(kernel, *rest)

        with mock.patch.object(absent_gpu.triton_compat, "compile_kernel", failing):
            backends.warn_once.cache_clear()
            yield tried


def test_a_failed_build_is_tried_once_and_warned_of_once(gluon_fails):
    with warnings.catch_warnings(record=True, action="always") as caught:
        for n in (3, 64, 200, 4096):
            x = torch.ones(1, 1, n, 64 if n % 2 else 128, dtype=torch.bfloat16)
            tw.matmul(x, x.mT), tw.attention(x, x, x, causal=n > 64)
        explanation = tw.explain(tw.attention, x, x, x)
    assert len(gluon_fails) == 2 and explanation.backend == "portable"
    assert "do not build under Triton" in explanation.declined["hopper"]
    (message,) = [str(warning.message) for warning in caught]
    assert all(
        part in message for part in (f"Triton {target.triton_version()}", "half the speed", "Upgrade tilewright")
    )


def test_check_says_that_a_build_failed(gluon_fails, monkeypatch):
    monkeypatch.setattr("tilewright.cli.console.device", lambda: torch.device("cpu"))
    result = CliRunner().invoke(app, ["check", "matmul/nn", "--backend", "hopper"])
    assert result.exit_code == 1
    assert "async_load" in result.output and "hopper kernels do not build under Triton" in result.output


@pytest.mark.gpu
def test_a_gpu_never_gets_the_reference_silently(monkeypatch):
    assert tw.explain(tw.matmul, randn(8, 8), randn(8, 8)).backend != "reference"
    monkeypatch.setattr(target, "has_triton", lambda: False)
    dispatch.forget_plans()
    with pytest.warns(RuntimeWarning, match="slow reference on the GPU, because Triton is not installed"):
        tw.matmul(randn(8, 8), randn(8, 8))
    dispatch.forget_plans()


def test_a_checkpoint_is_recomputed_on_the_forced_backend():
    x, seen = randn(8, 8, grad=True), []

    def layer(x):
        seen.append((backends.forced_backend(), torch.autograd.is_multithreading_enabled()))
        return tw.linear(x, x)

    with tw.backend("reference"):
        checkpoint(layer, x, use_reentrant=False).sum().backward()
    assert seen == [("reference", False)] * 2 and torch.autograd.is_multithreading_enabled()


def test_a_backend_can_be_forced_inside_a_compiled_function():
    def layer(x):
        with tw.backend("reference"):
            return tw.linear(x, x)

    x = randn(8, 8)
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="eager")(x), layer(x))
