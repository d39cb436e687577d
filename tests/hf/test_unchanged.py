"""The check in each call notices every kind of change, also after it has held and has only versions to go by."""

from collections import OrderedDict

import pytest
import torch

from tilewright.hf.unchanged import Unchanged

CHANGES = {
    "a hook": lambda x: x.register_forward_hook(print),
    "a hook put in by hand": lambda x: x._backward_pre_hooks.update({-1: print}),
    "a new table of hooks": lambda x: setattr(x, "_forward_pre_hooks", OrderedDict({-1: print})),
    "a setting": lambda x: setattr(x, "eps", 0.5),
    "a setting put in by hand": lambda x: vars(x).update(eps=0.5),
    "an equal weight": lambda x: setattr(x, "weight", torch.nn.Parameter(x.weight.detach().clone())),
    "a forward of its own": lambda x: setattr(x, "forward", print),
    "its class": lambda x: setattr(x, "__class__", torch.nn.RMSNorm),
}


@pytest.mark.parametrize("flags_flip", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed(change, flags_flip):
    unchanged = Unchanged(model := torch.nn.Sequential(torch.nn.Sequential(norm := torch.nn.LayerNorm(1))))
    assert unchanged.holds()
    model.train(not flags_flip)
    assert unchanged.holds() and unchanged.holds()
    CHANGES[change](norm)
    assert not unchanged.holds()
