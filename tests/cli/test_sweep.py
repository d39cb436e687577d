"""The benchmark's sweep covers every public operation and module, and its peers compute what we do."""

import inspect
import json
from pathlib import Path

import pytest
import torch

import tilewright as tw
from tests.support import DEVICE, relative_error, slow
from tilewright.cli.bench import sweep
from tilewright.cli.bench.sweep.work import Draw, Make

UNLIKE = ("sparse.sdd", "sparse.softmax")  # Their peers give the dense matrix.


class Tiny(Draw):
    def between(self, low, high):
        return 32

    def size(self, choices=()):
        return 16


def drawn(name):
    return sweep.KINDS[name](Tiny(name))[1]


def test_every_public_operation_and_module_has_a_kind():
    functions = {x for x in tw.__all__ if inspect.isfunction(getattr(tw, x))} - {"backend", "explain", "precompile"}
    others = {f"nn.{x}" for x in tw.nn.__all__} | {f"sparse.{x}" for x in tw.sparse.__all__ if x != "patterns"}
    assert {name.partition("-")[0] for name in sweep.KINDS} == functions | others


def test_the_stored_rows_are_those_of_their_seed():
    stored = {x["name"] for x in json.loads((Path(__file__).parents[2] / "docs" / "h100.json").read_bytes())}
    assert {x for x in stored if x.startswith("sweep/")} <= sweep.rows(1).keys() != sweep.rows(2).keys()


@pytest.mark.parametrize("name", [x for x in sweep.KINDS if x not in UNLIKE])
def test_pytorchs_way_gives_our_result(name):
    work = drawn(name)(Make(torch.float32, DEVICE.type))
    with tw.backend("reference"):
        ours = torch.utils._pytree.tree_leaves(work.ours())
    assert work.plain or work.libraries
    for peer in work.plain.values():
        for found, expected in zip(torch.utils._pytree.tree_leaves(peer()), ours, strict=True):
            assert found.shape == expected.shape and relative_error(found, expected) < 1e-3


@pytest.mark.parametrize("is_compiled", [False, *slow(True)])
@pytest.mark.parametrize("name", sweep.KINDS)
def test_a_row_runs(name, is_compiled, monkeypatch):
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda x, **options: compile(x, **options, backend="eager"))
    torch.compiler.reset()
    with tw.backend("reference"):
        row = sweep.in_variant(drawn(name), sweep.Variant(torch.bfloat16, True, is_compiled), DEVICE.type)
        first_peer = [x for who, x in row.peers.items() if who not in ("FLA", "FlashQLA")][:1]
        results = [x()() for x in (row.ours, row.checked or row.ours, *first_peer)]
    assert all(x.numel() for x in torch.utils._pytree.tree_leaves(results)) and row.clock == "wall"
