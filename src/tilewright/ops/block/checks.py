"""The shapes and types of a block's tensors. They are checked only in a call whose sizes have not been seen before."""

import torch

from tilewright.core.checks import FLOATS, check_length, check_shape
from tilewright.ops.block.problem import Attended, Backward, Design, Inputs, Options, layer_of
from tilewright.ops.conv.problem import MOST_TAPS
from tilewright.ops.gemm.problem import width_after
from tilewright.ops.rowwise.problem import WIDEST


class Misfit(ValueError):
    """A layer's tensors do not fit its design, or its input. Nothing has been launched."""


def _shapes_of(design: Design, hidden: int, up: int, ranks: dict[str, int]) -> dict[str, tuple[int, ...]]:
    """The shape of every tensor that the design could have, if each of the MLP's first layers has `up` rows."""
    size = design.head_size
    distinct = {x[:4] for x in design.heads.values()}
    own = design.recurrence
    widths = [(layer, number * (size if own is None else step)) for layer, number, _, step in distinct]
    widths += [] if own is None else [(own.forgetting, design.v.number), (own.beta, design.v.number)]
    layers = {name: (sum(width for x, width in widths if layer_of(x) == name), hidden) for name in design.projections}
    layers[design.attention.last] = hidden, design.q.number * size if own is None else design.v.number * design.v.step
    if design.mlp is not None:
        layers |= dict.fromkeys(design.up, (up, hidden))
        layers[design.mlp.last] = hidden, width_after(design.activation, up * len(design.up))
    norms = {x.name: (hidden,) for x in design.norms}
    norms |= {x.norm.name: (size * (x.number if x.norm_spans_heads else 1),) for x in design.heads.values() if x.norm}
    shapes = {f"{name}.weight": shape for name, shape in (layers | norms).items()}
    if own is not None:
        shapes |= dict(zip(own.tensors[1:], [(design.v.number,), (design.v.number,), (design.v.step,)], strict=True))
    for name, rank in ranks.items():
        shapes |= {f"{name}.lora_a": (rank, layers[name][1]), f"{name}.lora_b": (layers[name][0], rank)}
    return shapes | {f"{name}.bias": x[:1] for name, x in (layers | norms).items()} | {design.sinks: (design.q.number,)}


def why_not(design: Design, hidden: int, shapes: dict[str, torch.Size]) -> str | None:
    """Why tensors of these shapes do not fit the design."""
    shapes = shapes | {f"{layer}.weight": torch.Size(storage.shape) for layer, storage in design.stored}
    up = shapes[f"{design.up[0]}.weight"][0] if design.up else 0
    ranks = {x.layer: shapes[f"{x.layer}.lora_a"][0] for x in design.adapters}
    for name, shape in _shapes_of(design, hidden, up, ranks).items():
        if name in shapes and tuple(shapes[name]) != shape:
            return f"its {name} has shape {list(shapes[name])}, and not {list(shape)}"
        if name in shapes and len(shape) == 1 and shape[0] > WIDEST:
            return f"its {name} has more than {WIDEST} elements"
    if design.recurrence is not None:
        channels = sum(x.number * x.step for x in (design.q, design.k, design.v))
        conv = design.recurrence.tensors[0]
        if shapes[conv][:2] != (channels, 1) or not 1 <= shapes[conv][2] <= MOST_TAPS:
            return f"its {conv} has shape {list(shapes[conv])}"
        if any([f"{name}.bias" in shapes for name in design.projections]):
            return "the projections of its recurrence have biases"
    if len(design.up) == 2 and any([f"{name}.bias" in shapes for name in (*design.up, design.branches[-1].last)]):
        return "its gated MLP has biases"
    return None


def inputs(t: Inputs, options: Options) -> None:
    given = dict(zip(options.names, t.extras, strict=True))
    check_length("the number of heads of all tokens", t.x.shape[:2].numel() * options.design.q.number)
    if reason := why_not(options.design, t.x.shape[2], {name: x.shape for name, x in given.items()}):
        raise Misfit(reason)
    ranks = {x.layer: 0 for x in options.design.adapters}
    stored = {f"{layer}.weight" for layer, _ in options.design.stored}
    for name in _shapes_of(options.design, 0, 0, ranks).keys() & given.keys() - stored:
        if given[name].dtype not in FLOATS:
            raise Misfit(f"its {name} is {given[name].dtype}")


def attended(t: Attended, options: Options) -> None:
    (batch, length, _), design = t.inputs.x.shape, options.design
    heads, size = (design.v.number, design.v.step) if design.recurrence else (design.q.number, design.head_size)
    check_shape("attention's result", t.attended, "[B, H, S, D]", (batch, heads, length, size))
    inputs(t.inputs, options)


def backward(b: Backward, options: Options) -> None:
    inputs(b.inputs, options)
