"""Hypothesis strategies for cases of every operation, with any shapes, strides and options."""

import dataclasses
import os

import torch
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.internal.conjecture import providers

from tests.support import DEVICE
from tilewright.verify import attention, gemm, layer, lora, loss, recurrent, sparse

ON_GPU = DEVICE.type == "cuda"
EXAMPLES = int(os.environ.get("TILEWRIGHT_TEST_EXAMPLES", 40 if ON_GPU else 6))

# Hypothesis mixes in constants from the modules loaded so far, and the cases would then depend on the tests before.
providers.is_local_module_file = lambda path: False

# How a tensor may lie in memory. What lies around it is NaN, or for integers a wild value.
LAYOUTS = {
    "as-made": lambda x, fill: x,
    "reversed-axes": lambda x, fill: x.permute(*range(x.ndim)[::-1]).contiguous().permute(*range(x.ndim)[::-1]),
    "one-element-in": lambda x, fill: torch.cat([x.new_full([1], fill), x.flatten()])[1:].view(x.shape),
    "longer-rows": lambda x, fill: torch.nn.functional.pad(x, (0, 1), value=fill)[..., :-1],
    "aligned-slice": lambda x, fill: torch.nn.functional.pad(x, (8, 8 + -x.shape[-1] % 8), value=fill).narrow(
        -1, 8, x.shape[-1]
    ),
    "every-second": lambda x, fill: torch.stack([x, torch.full_like(x, fill)], 1)[:, 0],
}


def seeded(examples=EXAMPLES):
    """A failing case is reported as it was drawn: shrinking it would compile kernels for minutes."""
    chosen = settings(
        max_examples=examples,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: seed(0)(chosen(test))


def sizes(*edges, most):
    """Small numbers, and those on either side of a tile's edge."""
    return st.integers(2, most) | st.sampled_from([edge + off for edge in edges for off in (-1, 0, 1)]) | st.just(1)


def laid_out(x, layout):
    if isinstance(x, tuple):
        return tuple(laid_out(part, layout) for part in x)
    if not isinstance(x, torch.Tensor) or x.ndim == 0:
        return x
    return LAYOUTS[layout](x, torch.nan if x.is_floating_point() else 1 if x.element_size() == 1 else 2**30)


@st.composite
def with_any_strides(draw, cases):
    case, layouts = draw(cases), draw(st.lists(st.sampled_from(list(LAYOUTS)), min_size=5, max_size=5))

    def inputs(make):
        made = case.inputs(make).items()
        return {name: laid_out(x, layouts[i % len(layouts)]) for i, (name, x) in enumerate(made)}

    return dataclasses.replace(case, inputs=inputs, name=f"{case.name} {case.dtype} {case.options} {layouts}")


LENGTHS = sizes(64, 128, *((1024, 2048) if ON_GPU else ()), most=200)
KEYS = LENGTHS.map(lambda length: max(length, 9))  # the rule compares largest errors, so it needs a few
WIDTHS = sizes(8, 64, most=140)
HEADS = st.sampled_from([(4, 4), (4, 2), (3, 1), (6, 2)])
HEAD_SIZES = st.sampled_from([64, 128, 8, 20, 72, 96, 192, 256])
TYPES = st.sampled_from([torch.bfloat16, torch.float16, torch.float32])
ACTIVATIONS = st.sampled_from([name for name in gemm.PLAIN_ACTIVATIONS if "relu" not in str(name)])  # no kinks


def subsets(options):
    return st.lists(st.sampled_from(list(options)), max_size=4, unique=True)


def built(builder, *arguments, **options):
    return builder(f"{arguments}", *arguments, **options)


@st.composite
def dense_attention(draw):
    shape = (draw(st.integers(1, 2)), *draw(HEADS), draw(LENGTHS), draw(KEYS))
    d, dv = draw(HEAD_SIZES), draw(st.none() | HEAD_SIZES)
    return built(attention.dense, shape, *draw(subsets(attention.OPTIONS)), d=d, dv=dv, dtype=draw(TYPES))


@st.composite
def packed_attention(draw):
    pairs = draw(st.lists(st.tuples(LENGTHS | st.just(0), LENGTHS | st.just(0)), max_size=3))
    q_sizes, k_sizes = zip(*draw(st.permutations([*pairs, (draw(KEYS), draw(KEYS))])), strict=True)
    arguments = q_sizes, draw(st.sampled_from([None, k_sizes])), *draw(subsets(attention.PACKED_OPTIONS))
    return built(attention.packed, *arguments, d=draw(HEAD_SIZES), heads=draw(HEADS), dtype=draw(TYPES))


@st.composite
def sparse_attention(draw):
    block, axes = draw(st.sampled_from([64, 128, 32, 16])), draw(st.integers(2, 4))
    lengths = KEYS if ON_GPU or block > 32 else st.integers(17, 70)
    shape = (draw(st.integers(1, 2)), *draw(HEADS), draw(lengths), draw(lengths))
    return built(sparse.sparse_attention, shape, block, axes, *draw(subsets(attention.OPTIONS)), dtype=draw(TYPES))


@st.composite
def matmul(draw):
    m, n, k, activation = draw(LENGTHS), draw(WIDTHS), draw(LENGTHS), draw(ACTIVATIONS)
    options = {"activation": activation, "split_k": draw(st.none() | st.integers(1, 5))}
    arguments = m, n * (1 + ("glu" in str(activation))), k, draw(st.sampled_from(["nn", "nt", "tn", "tt"]))
    return built(gemm.matmul, *arguments, draw(st.booleans()), options=options, dtype=draw(TYPES))


@st.composite
def grouped(draw):
    groups = tuple(draw(st.lists(LENGTHS | st.just(0), min_size=1, max_size=5)))
    arguments, activation = (groups, draw(st.integers(0, 70)), draw(WIDTHS)), draw(ACTIVATIONS)
    if draw(st.booleans()):
        return built(gemm.weight_grad, *arguments, draw(WIDTHS), dtype=draw(TYPES))
    n, master, transposed = draw(WIDTHS) * (1 + ("glu" in str(activation))), draw(st.booleans()), draw(st.booleans())
    return built(gemm.grouped, *arguments, n, activation, master, transposed, dtype=draw(TYPES))


@st.composite
def moe(draw):
    activation = draw(ACTIVATIONS.filter(bool) | st.just(gemm.interleaved_gate))
    arguments = draw(LENGTHS), draw(st.integers(1, 5)), draw(st.integers(1, 3)), draw(WIDTHS), draw(WIDTHS), activation
    flags = {name: draw(st.booleans()) for name in ("bias", "master", "transposed")}
    return built(gemm.moe, *arguments, **flags, dtype=draw(TYPES))


@st.composite
def block_sparse(draw):
    blocks = (draw(st.integers(1, 2)), draw(st.integers(1, 3)), draw(st.integers(1, 4)))
    keep, block, dtype = sparse.scattered(*blocks), draw(st.sampled_from([64, 128, 32, 16])), draw(TYPES)
    if mode := draw(st.sampled_from([*sparse.MODES, ""])):
        size, batch, transpose = draw(WIDTHS), draw(st.integers(1, 2)), draw(st.booleans())
        return sparse.product(
            f"{blocks, block, size, batch, transpose}", mode, keep, block, size, batch, transpose, dtype=dtype
        )
    terms = [sparse.every_term] if blocks[0] == 2 else []
    return sparse.softmax(f"{blocks, block}", keep, block, *terms, dtype=dtype)


@st.composite
def packing(draw):
    """A batch's shape, and the lengths of its packed sequences if it has any."""
    if lengths := tuple(draw(st.lists(LENGTHS | st.just(0), max_size=3))):
        return (1, sum(lengths) + draw(st.integers(9, 20))), (*lengths, 9)
    return (draw(st.integers(1, 2)), draw(KEYS)), ()


@st.composite
def recurrence(draw):
    (shape, lengths), kind = draw(packing()), draw(st.sampled_from(["delta", "kda", "mamba"]))
    heads, sizes = draw(st.sampled_from([(1, 1), (1, 2), (2, 2), (1, 3)])), (draw(WIDTHS) + 3, draw(WIDTHS) + 3)
    gates = draw(st.sampled_from([0.05, 1.0])), None if kind == "mamba" else draw(st.sampled_from([1.0, 2.0]))
    arguments = shape, heads, sizes, *gates, lengths, draw(st.booleans())
    return recurrent.recurrence(f"{kind} {arguments}", *arguments, dtype=draw(TYPES))


@st.composite
def convolution(draw):
    (shape, lengths), options = draw(packing()), draw(st.sampled_from([{}, recurrent.SILU]))
    arguments = (*shape, draw(WIDTHS)), draw(st.integers(1, 8)), draw(st.booleans()), lengths, draw(st.booleans())
    return built(recurrent.conv, *arguments, options=options, dtype=draw(TYPES))


@st.composite
def norm(draw):
    builder = draw(st.sampled_from([layer.norm, layer.norm_of_sum, layer.gated_norm, layer.layer_norm]))
    return built(builder, draw(st.integers(1, 3)), draw(KEYS), draw(WIDTHS) + 7, dtype=draw(TYPES))


@st.composite
def adapters(draw):
    tokens, hidden, inner, dtype = draw(KEYS), draw(WIDTHS) + 7, draw(WIDTHS) + 7, draw(TYPES)
    ranks = [draw(sizes(16, 64, most=40)) for _ in range(3)]
    cases = [
        (gemm.linear, ((tokens, hidden), 2 * inner, draw(ACTIVATIONS)), ["weight"]),
        (layer.mlp, ((tokens, hidden), inner), ["gate", "up", "down"]),
        (gemm.grouped, ((tokens, 0, 3), 2, hidden, inner), ["weight"]),
        (gemm.moe, (tokens, 3, 2, hidden, inner), ["up", "down"]),
    ]
    builder, arguments, weights = draw(st.sampled_from(cases))
    case = builder(f"{arguments} {ranks}", *arguments, dtype=dtype)
    return lora.adapted(case, **dict(zip(weights, ranks, strict=False)))


@st.composite
def output_layer(draw):
    shape, vocabulary, master, dtype = (draw(KEYS), draw(WIDTHS)), draw(KEYS), draw(st.booleans()), draw(TYPES)
    name, options = f"{shape, vocabulary, master}", {"reduction": draw(st.sampled_from(["mean", "sum", "none"]))}
    if (kind := draw(st.sampled_from(["cross entropy", "log-probs", "distillation"]))) == "distillation":
        options |= {"beta": draw(st.sampled_from([0.0, 0.3, 1.0]))}
        return loss.distillation(name, shape, vocabulary, master, options=options, dtype=dtype)
    head = loss.head(shape, vocabulary, draw(st.sampled_from([0.0, 1.0])), master)
    if kind == "log-probs":
        return loss.log_probs(name, loss.adding(head, "scale", shape[0]), dtype=dtype)
    terms = {"softcap": 6.0, **loss.TERMS}
    head = loss.adding(head, "class_weight", vocabulary) if draw(st.booleans()) else head
    return loss.linear(name, head, options=options | {x: terms[x] for x in draw(subsets(terms))}, dtype=dtype)


STRATEGIES = dense_attention, packed_attention, sparse_attention, matmul, grouped, moe, block_sparse
STRATEGIES += recurrence, convolution, norm, adapters, output_layer
FAMILIES = {family.__name__: with_any_strides(family()) for family in STRATEGIES}
