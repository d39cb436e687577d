import threading
import warnings

import pytest
import torch

import tilewright as tw
from tests.support import DEVICE, randn
from tilewright.core import backends, target


def test_explain_names_the_backend_and_why_the_faster_ones_declined():
    x = torch.ones(4, 8)
    explanation = tw.explain(tw.linear, x, x)
    assert explanation.backend == "reference"
    assert list(explanation.declined) == ["hopper", "portable"]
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
        pytest.raises(ValueError, match="must be one of hopper, portable, reference, got 'cudnn'"),
        tw.backend("cudnn"),
    ):
        pass


def test_the_backward_pass_keeps_the_backend_after_the_block(kernels, monkeypatch):
    x, served = randn(8, 8, grad=True), []
    out, run = tw.linear(x, x), backends.Family.run
    monkeypatch.setattr(
        backends.Family,
        "run",
        lambda self, name, forced, *rest: served.append(forced) or run(self, name, forced, *rest),
    )
    with tw.backend("reference"):
        out.sum().backward()
    assert served == [kernels, kernels]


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


def test_gluon_failing_under_an_untested_triton_warns_once_and_uses_portable(monkeypatch):
    pytest.importorskip("triton")
    load = backends.importlib.import_module

    def without_gluon(name):
        if name.endswith(".hopper"):
            raise ImportError("no Gluon")
        return load(name)

    monkeypatch.setattr(backends, "why_not_here", lambda *_: None)
    monkeypatch.setattr(backends.importlib, "import_module", without_gluon)
    monkeypatch.setattr("tilewright.core.triton_compat.TESTED", False)
    monkeypatch.setattr(backends, "_choices", {})
    backends.warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        served = [tw.explain(tw.matmul, randn(n, 8), randn(8, 8)).backend for n in (3, 5)]
    assert served == ["portable", "portable"]
    assert ["do not build under Triton" in str(warning.message) for warning in caught] == [True]


@pytest.mark.gpu
def test_a_gpu_never_gets_the_reference_silently(monkeypatch):
    assert tw.explain(tw.matmul, randn(8, 8), randn(8, 8)).backend != "reference"
    monkeypatch.setattr(target, "has_triton", lambda: False)
    monkeypatch.setattr(backends, "_choices", {})
    with pytest.warns(RuntimeWarning, match="slow reference on the GPU, because Triton is not installed"):
        tw.matmul(randn(8, 8), randn(8, 8))
