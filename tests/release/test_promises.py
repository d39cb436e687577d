"""Programs written against a release, and the files stored with it, keep working. Each release has a folder here."""

import json
from pathlib import Path

import pytest
import torch

import tilewright as tw
from tests.release import surface
from tests.support import DEVICE, randn
from tilewright.core import tuning
from tilewright.runtime.target import target_of

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))
MODULES = {
    "linear": lambda: tw.nn.Linear(8, 6),
    "activated": lambda: tw.nn.Linear(8, 6, activation="swiglu"),
    "mlp": lambda: tw.nn.GatedMLP(8, 4, bias=True),
    "moe": lambda: tw.nn.MoE(8, 4, 4, 2),
}

pytestmark = [pytest.mark.oldest, pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)]


def released(release, part):
    return json.loads((release / "surface.json").read_text())[part]


def still_takes(new, old):
    """Positional parameters keep their places, all keep their defaults, and whatever is new is optional."""
    positional = [p for p in old if p.startswith("POSITIONAL")]
    optional = all("=" in p or p.startswith("VAR_") for p in new if p not in old)
    return new[: len(positional)] == positional and set(old) <= set(new) and optional


def test_signatures(release):
    now, old = surface.signatures(), released(release, "signatures")
    assert [name for name in old if name not in now or not still_takes(now[name], old[name])] == []
    attention = old["tilewright:attention"]
    assert not still_takes(attention[1:], attention) and not still_takes([*attention, "KEYWORD_ONLY x"], attention)


def test_flags_and_benchmark_rows(release):
    now = surface.public_surface()
    for command, flags in released(release, "flags").items():
        assert set(flags) <= set(now["flags"][command]), command
    assert set(released(release, "rows")) <= set(now["rows"])


def test_schemas_take_the_calls_that_they_took(release):
    now = surface.schemas()
    for name, text in released(release, "schemas").items():
        old, new = torch._C.parse_schema(text), torch._C.parse_schema(now[name])
        assert [str(x.type) for x in new.returns] == [str(x.type) for x in old.returns], name
        for before, after in zip(old.arguments, new.arguments[: len(old.arguments)], strict=True):
            assert (after.name, after.is_write) == (before.name, before.is_write), name
            assert before.type.isSubtypeOf(after.type), (name, before.name)
        assert all(x.has_default_value() for x in new.arguments[len(old.arguments) :]), name


def test_operations_run_on_their_released_arguments(release):
    q, ops = torch.randn(1, 2, 5, 8, requires_grad=True), torch.ops.tilewright
    types = [torch.float32] * 4
    out, lse, *_ = ops.attention(q, q, q, *[None] * 11, None, None, 0, None, 0, 2.0, 0.0, *types, None, "")
    expected = tw.attention(q, q, q, causal=True, softcap=2.0, return_lse=True)
    torch.testing.assert_close((out, lse), expected)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), q) for x in (out, expected[0])))
    product = ops.matmul(a=q, b=q.mT, bias=None, dtype=q.dtype, out_dtype=q.dtype, split_k=0, backend="")
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), q) for x in (product, q @ q.mT)))


def test_what_explain_returns(release, kernels):
    q = randn(1, 1, 64, 64)
    assert set(tw.explain(tw.matmul, q, q).config) >= {"tile", "stages", "layout", "split_k"}
    own = {"hopper": {"consumers", "stages"}, "ampere": set(), "portable": {"num_warps", "num_stages"}}[kernels]
    assert set(tw.explain(tw.attention, q, q, q).config) >= {"queries", "keys", "stacked_heads", *own}


@pytest.mark.parametrize("name", MODULES)
def test_pickled_modules_and_their_state_dicts(release, name):
    stored, fresh = torch.load(release / f"{name}.pt", weights_only=False), MODULES[name]()
    fresh.load_state_dict(stored["state"])
    for module in (stored["module"], fresh):
        out = module(stored["x"])
        torch.testing.assert_close(out[0] if name == "moe" else out, stored["y"])
        assert list(module.state_dict()) == list(stored["state"])
    assert [type(x) for x in stored["module"].modules()] == [type(x) for x in fresh.modules()]


def test_pickled_values(release):
    layout = torch.load(release / "layout.pt")
    assert (layout.keep.int().tolist(), layout.block) == ([[[1, 0, 1], [0, 0, 0]], [[0, 1, 0], [1, 1, 0]]], 64)
    assert torch.load(release / "precision.pt", weights_only=False) == tw.Precision(tile=torch.float16)


def test_a_tuning_table(release, tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    gpu = target_of(DEVICE).name
    tuning.user_table(gpu).write_text(
        json.dumps(json.loads((release / "tuning-table.json").read_text()) | {"gpu": gpu})
    )
    tuning.reload()
    try:
        with tw.backend("portable"):
            assert tw.explain(tw.matmul, randn(4096, 64), randn(64, 4096)).config["tile"] == (64, 128, 64)
    finally:
        tuning.reload()
