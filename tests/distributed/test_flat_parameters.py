"""FSDP1 keeps one flat parameter for each unit, and gives the modules views of it, which are not parameters."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import tilewright as tw
from tests.hf.tiny import build, tokens
from tests.support import relative_error
from tilewright.hf import compaction

pytestmark = [pytest.mark.xdist_group("ranks"), pytest.mark.oldest, pytest.mark.slow]
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1, "linear_num_value_heads": 2}
HYBRID |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}


def wrapped(model, kinds, group, use_orig_params):
    options = {"device_id": torch.device("cpu"), "use_orig_params": use_orig_params}
    return FullyShardedDataParallel(model, group, auto_wrap_policy=ModuleWrapPolicy(kinds), **options)


def assert_same_step(ours, stock, loss_of, group):
    """Each rank has one row, and `stock` has them all. Two steps, since the first may leave something stale."""
    rows, before = tokens(dist.get_world_size(group)), copy.deepcopy(stock.state_dict())
    for model, own in ((ours, rows[dist.get_rank(group), None]), (stock, rows)):
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        for _ in range(2):
            with tw.backend("portable" if model is ours else "reference"):
                loss_of(model, own).backward()
            optimizer.step()
            optimizer.zero_grad()
    with FullyShardedDataParallel.summon_full_params(ours):
        for name, weight in ours.named_parameters():
            assert relative_error(weight - before[name], stock.get_parameter(name) - before[name]) < 2e-3, name


def enabled(group, family, before, use_orig_params, units):
    stock = build(family, **HYBRID if family == "qwen3_5_text" else {"num_hidden_layers": 1}).train()
    for name, weight in stock.named_parameters():  # Gemma's norms start with weights of 0, with which many forms agree.
        weight.detach().mul_("norm" not in name or family != "gemma3_text")
    model, kinds = copy.deepcopy(stock), {type(stock.model.layers[0].get_submodule(path)) for path in units}
    model.gradient_checkpointing_enable()
    ours = wrapped(tw.hf.enable(model, logits=False) if before else model, kinds, group, use_orig_params)
    ours = ours if before else tw.hf.enable(ours, logits=False)
    assert_same_step(ours, stock, lambda model, rows: model(rows, labels=rows, use_cache=False).loss, group)
    with tw.backend("portable"):
        report = tw.hf.explain(ours)
    if units == [""] and (before or not use_orig_params):  # Otherwise `enable` finds flat shards in the weights' place.
        assert {row.reason for row in report if row.part == "whole layer"} == {""}, report


def padded(group):
    """The ranks' rows lose different numbers of tokens."""

    def loss_of(model, rows):
        real = torch.arange(rows.shape[1]) <= rows[:, :1] % 7 + 2
        labels = rows.where(real, -100)
        return model(
            rows, attention_mask=real.long(), labels=labels, use_cache=False, num_items_in_batch=len(rows)
        ).loss

    stock = build("llama", num_hidden_layers=1).train()
    ours = wrapped(tw.hf.enable(copy.deepcopy(stock), logits=False), {type(stock.model.layers[0])}, group, True)
    with mock.patch.object(compaction, "compacted", wraps=compaction.compacted) as compacted:
        assert_same_step(ours, stock, loss_of, group)
    assert compacted.call_count == 2


def test_it_skips_its_padding(ranks):
    ranks.run(2, padded)


@pytest.mark.parametrize(
    ("family", "before", "use_orig_params", "units"),
    [
        *[("gemma3_text", before, original, [""]) for before in (True, False) for original in (True, False)],
        ("qwen3_5_text", False, False, [""]),
        ("llama", True, False, ["self_attn", "mlp"]),
        ("llama", False, False, ["self_attn", "mlp"]),
        ("llama", True, False, ["mlp.up_proj", "input_layernorm"]),
    ],
)
def test_an_enabled_model_trains_as_in_one_process(ranks, family, before, use_orig_params, units):
    ranks.run(2, enabled, family, before, use_orig_params, units)


def hand_written(group, use_orig_params):
    stock = torch.nn.Sequential(torch.nn.Embedding(97, 32), tw.nn.TransformerBlock(32, 2, 32, norm="layer", bias=True))
    for weight in stock.parameters():
        weight.detach().add_(0.1 * torch.randn_like(weight))
    ours = wrapped(copy.deepcopy(stock), {tw.nn.TransformerBlock}, group, use_orig_params)
    assert_same_step(ours, stock, lambda model, rows: model(rows).square().mean(), group)


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_so_does_a_transformer_block(ranks, use_orig_params):
    ranks.run(2, hand_written, use_orig_params)
