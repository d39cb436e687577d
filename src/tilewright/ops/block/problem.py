"""A block's declared choices, and what its passes hand to a backend.

    x = x + out(attention(heads(norm(x))))        x = x + down(activation(up(norm(x))))

The choices name each linear layer and each norm. Its tensors then go by `<name>.weight` and `<name>.bias`, as in a
state dict, and either may be absent.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.ops.attention.problem import Options as AttentionOptions
from tilewright.ops.common.copies import Copies
from tilewright.ops.gemm.problem import Storage


class Norm(NamedTuple):
    name: str
    eps: float
    offset: float = 0.0
    centred: bool = False  # Whether it is a LayerNorm, and not an RMS norm.


class Heads(NamedTuple):
    """Where the heads of Q, K, V or the output gate lie among a linear layer's columns, and their norm."""

    layer: str
    number: int
    start: int  # The first head begins at this column,
    step: int  # and each of the others this many columns after the one before.
    norm: Norm | None = None
    norm_spans_heads: bool = False  # Whether the norm takes all of a token's heads together.


class Branch(NamedTuple):
    """How attention or the MLP leaves the residual stream, and joins it again."""

    last: str  # The linear layer that ends it.
    before: Norm | None = None
    after: Norm | None = None  # This applies to the branch's result,
    dropout: float = 0.0
    multiplier: float = 1.0
    of_sum: Norm | None = None  # and this to its sum with the stream.
    joins: bool = True  # Otherwise the block returns the branch's result itself.


class Adapter(NamedTuple):
    """LoRA beside a linear layer. Its tensors go by `<layer>.lora_a` and `<layer>.lora_b`."""

    layer: str
    scale: float
    dropout: float = 0.0


class Interleaved(NamedTuple):
    """A linear layer that gives several results, whose columns alternate for each key head, as in Qwen3-Next.

    A design names those results where it would otherwise name linear layers.
    """

    layer: str
    widths: tuple[int, ...]  # Each result has this many columns for one key head.

    @property
    def names(self) -> list[str]:
        return [f"{self.layer}[{index}]" for index in range(len(self.widths))]

    def views(self, whole: Tensor) -> dict[str, Tensor]:
        """Views each of the interleaved results by its name, as `[B, S, key heads, width]`."""
        by_head = whole.unflatten(2, (whole.shape[2] // sum(self.widths), sum(self.widths)))
        return {name: by_head.narrow(3, sum(self.widths[:i]), self.widths[i]) for i, name in enumerate(self.names)}


def layer_of(result: str) -> str:
    """The linear layer that gives the result of this name."""
    return result.partition("[")[0]


class Recurrence(NamedTuple):
    """The gated delta rule in attention's place, between a convolution with SiLU and a norm of each head with a gate.

    The heads of Q, K, V and the gate then lie side by side, and each one's `step` is its size.
    """

    conv: str  # Its weight is `[channels, 1, taps]`, for the channels of Q, K and V in that order.
    forgetting: str  # This linear layer gives `log_decay = -exp(log_rate) * softplus(result + rate_bias)`,
    beta: str  # and this one `beta = beta_scale * sigmoid(result)`.
    log_rate: str  # This and the next are the names of tensors.
    rate_bias: str
    beta_scale: float
    norm: Norm
    gate_activation: str
    interleaved: tuple[Interleaved, ...] = ()

    @property
    def tensors(self) -> tuple[str, ...]:
        return f"{self.conv}.weight", self.log_rate, self.rate_bias, f"{self.norm.name}.weight"


class Design(NamedTuple):
    head_size: int
    q: Heads
    k: Heads
    v: Heads
    attention: Branch
    mlp: Branch | None = None  # Without it the block ends after attention, and its caller runs the rest.
    up: tuple[str, ...] = ()  # The MLP's first layer, or one for each half of its gate.
    activation: str = ""
    gate: Heads | None = None  # Attention's result is multiplied by the sigmoid of these.
    sinks: str = ""  # The name of the tensor of attention's sinks, if it has any.
    interleaved: bool = False  # Whether the rotation pairs neighbouring channels.
    adapters: tuple[Adapter, ...] = ()
    # The layers whose weights are quantized, which only a block that `is_fused` can have. Their tensors go by
    # `<layer>.weight`, `<layer>.scales` and so on, and nothing here checks those.
    stored: tuple[tuple[str, Storage], ...] = ()
    recurrence: Recurrence | None = None

    @property
    def heads(self) -> dict[str, Heads]:
        return {"q": self.q, "k": self.k, "v": self.v} | ({} if self.gate is None else {"gate": self.gate})

    @property
    def projected(self) -> list[str]:
        """The names of the projections' results."""
        of_gates = [] if self.recurrence is None else [self.recurrence.forgetting, self.recurrence.beta]
        return list(dict.fromkeys([x.layer for x in self.heads.values()])) + of_gates

    @property
    def projections(self) -> list[str]:
        return list(dict.fromkeys([layer_of(name) for name in self.projected]))

    @property
    def convolved(self) -> list[str]:
        return list(dict.fromkeys([x.layer for x in (self.q, self.k, self.v)]))

    @property
    def branches(self) -> list[Branch]:
        return [self.attention] if self.mlp is None else [self.attention, self.mlp]

    @property
    def layers(self) -> list[str]:
        return [*self.projections, *self.up, *[x.last for x in self.branches]]

    @property
    def norms(self) -> list[Norm]:
        of_branches = [norm for x in self.branches for norm in (x.before, x.after, x.of_sum)]
        return [x for x in (*of_branches, self.q.norm, self.k.norm, self.v.norm) if x is not None]


class Layer(NamedTuple):
    """A design with its tensors."""

    design: Design
    names: tuple[str, ...]
    tensors: tuple[Tensor, ...]
    dtype: torch.dtype  # The type of the products' operands and results. The residual stream keeps its own.
    fp8: bool = False


class Rotation(NamedTuple):
    cos: Tensor  # [B or 1, S, columns], with a column for each pair or for each rotated channel
    sin: Tensor
    pairs: int


class Attending(NamedTuple):
    """Attention's options, as `tw.attention` takes them. With `offsets`, the batch is one row of packed sequences.

    A recurrence takes only those, and a `mask` of padding.
    """

    causal: bool = True
    window: tuple[int | None, int | None] | None = None
    key_range: tuple[Tensor, Tensor] | None = None  # Each is `[B or 1, S]`.
    mask: Tensor | None = None
    offsets: Tensor | None = None
    scale: float | None = None
    softcap: float | None = None
    dropout: float = 0.0
    # With shared prefixes the batch is one row, and the keys are copies of its tokens'. Their sequences then have
    # offsets of their own.
    copies: Copies | None = None
    key_offsets: Tensor | None = None


class Options(NamedTuple):
    backend: str
    design: Design
    names: tuple[str, ...]  # The names of the `extras`.
    dtype: torch.dtype
    fp8: bool
    tf32: bool
    pairs: int
    attention: AttentionOptions | None = None
    needs_grad: tuple[bool, ...] = ()  # For each of the layer's tensors.
    keeps: bool = False  # Whether the forward pass keeps what the backward pass needs. If not, that recomputes it.
    returns_keys: bool = False


class Inputs(NamedTuple):
    """The `extras` are the layer's tensors. After those come any that an earlier pass kept, and then any `.grad`s."""

    x: Tensor  # [B, S, hidden]
    cos: Tensor | None = None
    sin: Tensor | None = None
    seed: Tensor | None = None
    mask: Tensor | None = None
    key_start: Tensor | None = None
    key_end: Tensor | None = None
    offsets: Tensor | None = None
    key_offsets: Tensor | None = None
    sources: Tensor | None = None  # These three are the keys' `Copies`.
    by_source: Tensor | None = None
    firsts: Tensor | None = None
    extras: tuple[Tensor, ...] = ()


class Kept(NamedTuple):
    names: tuple[str, ...]
    tensors: tuple[Tensor, ...]


class Attended(NamedTuple):
    attended: Tensor  # [B, H, S, D]
    inputs: Inputs


class Backward(NamedTuple):
    grad: Tensor
    k_grad: Tensor | None  # These come from whoever else has used the keys and the values.
    v_grad: Tensor | None
    inputs: Inputs


def grad_of(name: str) -> str:
    """The name of the `.grad` that this tensor's gradient is added to."""
    return f"{name}.grad"
