"""Finds out whether a mixer is the gated delta rule as a block runs it, and which of its children plays which part.

Its own code runs with random numbers in the place of its projections' results, beside each way to assign those.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tilewright.hf.blocks.watch import Stub, Unlike, require
from tilewright.hf.parts import gated_norm, probe, recurrent, shape_of, tensors_of
from tilewright.hf.switch import current_part, stock
from tilewright.ops.block import chained
from tilewright.ops.block.problem import Branch, Design, Heads, Interleaved, Norm, Recurrence
from tilewright.ops.conv.problem import MOST_TAPS
from tilewright.ops.recurrent.problem import LARGEST_HEAD
from tilewright.runtime.torch_compat import bare_copy

LENGTH = 6
SIZES = ("num_k_heads", "head_k_dim", "num_v_heads", "head_v_dim")


def is_candidate(module: Module) -> bool:
    return recurrent.is_candidate(module) and all(name in vars(module) for name in SIZES)


def design_of(mixer: Any, path: str) -> Design:
    """Finds the mixer's design, whose names begin with `path`. It raises `Unlike` if there is none."""
    part = current_part(mixer)
    require(isinstance(part, recurrent.Recurrent) and not part.left, "its recurrence is not on tilewright")
    require(not (reason := probe.why_not(mixer)), reason or "")
    layers = {f"{path}.{name}": x for name, x in mixer.named_children() if hasattr(x, "in_features")}
    results = {name: probe.random(1, LENGTH, x.out_features) for name, x in layers.items()}
    inside_layers = tuple(f"{name}." for name in layers)
    holders = [(at, x) for at, x in mixer.named_modules(prefix=path) if not f"{at}.".startswith(inside_layers)]
    weights = {f"{at}.{name}": probe.random(*shape_of(y)) for at, x in holders for name, y in tensors_of(x).items()}
    last, mixed, others = _watched(mixer, path, results, weights)
    widths = {name: x.shape[2] for name, x in results.items() if name != last}
    for design in _designs(mixer, path, widths, list(weights), Branch(last)):
        if sorted(design.projections) == others and probe.agree(
            [mixed], [chained.mixed(design, results, weights, None)]
        ):
            return design
    raise Unlike("its mixer is not the gated delta rule between linear layers")


def _watched(
    mixer: Any, path: str, results: dict[str, Tensor], weights: dict[str, Tensor]
) -> tuple[str, Tensor, list[str]]:
    """Runs the mixer, and returns its last layer with that one's input, and the layers that read its own input.

    Its code runs with our functions, which agree with the library's. Those may call FLA's, which need a GPU.
    """
    given: dict[str, Tensor] = {}

    def twin_of(module: Module, path: str) -> Any:
        if path in results:
            return Stub(module, lambda x: given.setdefault(path, x) is x and results[path].clone())
        twin = bare_copy(module)
        vars(twin).update({name: weights[f"{path}.{name}"] for name in tensors_of(module)})
        vars(twin).update({name: twin_of(x, f"{path}.{name}") for name, x in module.named_children()}, _hf_hook=None)
        return Stub(twin, functools.partial(current_part(mixer).forward if module is mixer else stock, twin))

    x = probe.random(1, LENGTH, 1)
    returned = twin_of(mixer, path)(x)
    last, mixed = list(given.items())[-1]
    require(torch.equal(returned, results[last]), "its mixer does not end with a linear layer")
    return last, mixed, sorted(name for name, y in given.items() if name != last and torch.equal(y, x))


def _gates_its_result(module: Module) -> bool:
    return isinstance(part := current_part(module), gated_norm.GatedNorm) and part.groups == 1 and not part.gates_input


def _interleaved(mixer: Any, widths: dict[str, int]) -> tuple[Interleaved, ...]:
    """Describes projections whose results alternate by head.

    Of just two projections, the wider gives Q, K, V and the norm's gate, and the other the delta rule's gates.
    """
    key_heads, size, heads, value_size = (getattr(mixer, name) for name in SIZES)
    group = heads // key_heads
    by_width = sorted(widths, key=widths.__getitem__)
    shares = (group, group), (size, size, group * value_size, group * value_size)
    fits = [widths[name] for name in by_width] == [key_heads * sum(x) for x in shares]
    return tuple(map(Interleaved, by_width, shares))[::-1] if fits else ()


def _designs(mixer: Any, path: str, widths: dict[str, int], weights: list[str], branch: Branch) -> Iterator[Design]:
    key_heads, size, heads, value_size = (getattr(mixer, name) for name in SIZES)
    convs = [(f"{path}.{name}", x) for name, x in mixer.named_children() if isinstance(x, torch.nn.Conv1d)]
    norms = [(f"{path}.{name}", x) for name, x in mixer.named_children() if _gates_its_result(x)]
    vectors = [name for name in weights if name.rpartition(".")[0] == path]
    require(len(convs) == len(norms) == 1 and len(vectors) == 2 and len(weights) == 4, "its mixer has other parts")
    require(max(size, value_size) <= LARGEST_HEAD and convs[0][1].kernel_size[0] <= MOST_TAPS, "its mixer is too wide")
    keys = key_heads * size
    values = heads * value_size
    interleaved = _interleaved(mixer, widths)
    widths = {name: key_heads * n for x in interleaved for name, n in zip(x.names, x.widths, strict=True)} or widths
    norm = Norm(norms[0][0], norms[0][1].variance_epsilon)
    activation = current_part(norms[0][1]).activation
    for *convolved, gate, forgetting, beta in itertools.permutations(widths) if len(widths) in (4, 6) else ():
        is_fused = len(convolved) == 1
        expected = [*([2 * keys + values] if is_fused else [keys, keys, values]), values, heads, heads]
        if [widths[name] for name in (*convolved, gate, forgetting, beta)] != expected:
            continue
        layers, starts = (convolved * 3, (0, keys, 2 * keys)) if is_fused else (convolved, (0, 0, 0))
        q, k, v = map(Heads, layers, (key_heads, key_heads, heads), starts, (size, size, value_size))
        for (log_rate, bias), scale in itertools.product(itertools.permutations(vectors), (1.0, 2.0)):
            own = Recurrence(convs[0][0], forgetting, beta, log_rate, bias, scale, norm, activation, interleaved)
            yield Design(size, q, k, v, branch, gate=Heads(gate, heads, 0, value_size), recurrence=own)
