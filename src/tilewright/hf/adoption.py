"""Switches the adapters that PEFT has put into a model since `enable`, and the parts that have gone back to stock."""

import sys

from torch.nn import Module

from tilewright.hf.parts import Kind, adapted_experts, adapted_linear
from tilewright.hf.switch import basis_of, part_of, switch, take_back, why_out_of_reach

KINDS: tuple[Kind, ...] = (adapted_experts, adapted_linear)


def adopt(switched: Module) -> bool:
    """Switches those inside this module. It returns true, so that a caller can remember having done so."""
    for module in switched.modules():
        take_back(module)
        kind = next((kind for kind in KINDS if kind.is_candidate(module)), None) if "peft" in sys.modules else None
        if kind is not None and part_of(module) is None and not why_out_of_reach(module):
            switch(module, kind.recognise(module), basis_of(switched).said)  # type: ignore[arg-type]
    return True
