"""A block whose tokens mix by the gated delta rule, as three in four of Qwen3.5's do, on tilewright or on PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tilewright as tw

TAPS, CHUNK = 4, 64


def torch_delta_rule(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
    """In chunks, as docs/linear-attention.md derives it."""
    q, k = (x.float() * (x.float().square().sum(3, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    state = q.new_zeros(len(q), q.shape[2], k.shape[3], v.shape[3])
    results = []
    heads = (x.transpose(1, 2).float() for x in (q * q.shape[3] ** -0.5, k, v, log_decay[..., None], beta[..., None]))
    with torch.autocast(v.device.type, enabled=False):
        for queries, keys, values, logs, rates in zip(*(x.split(CHUNK, 2) for x in heads), strict=True):
            sums, written = logs.cumsum(2), rates * keys
            decay = (sums - sums.mT).tril().exp().tril()
            unexplained = values - sums.exp() * keys @ state
            errors = torch.linalg.solve_triangular(
                keys @ written.mT * decay, unexplained, upper=False, unitriangular=True
            )
            results.append(sums.exp() * queries @ state + (queries @ written.mT * decay) @ errors)
            state = sums[:, :, -1:].exp() * state + (decay[:, :, -1:].mT * written).mT @ errors
    return torch.cat(results, 2).transpose(1, 2).to(v.dtype)


class DeltaBlock(nn.Module):
    def __init__(self, width: int, heads: int, mlp: nn.Module, eps: float, stock: bool, fp8: bool) -> None:
        super().__init__()
        kinds, options = (nn, {}) if stock else (tw.nn, {"fp8": fp8})
        self.heads, self.eps, self.stock, self.mlp = heads, eps, stock, mlp
        self.mixer_norm, self.mlp_norm = kinds.RMSNorm(width, eps), kinds.RMSNorm(width, eps)
        self.qkv, self.gate, self.project = (kinds.Linear(width, n * width, bias=False, **options) for n in (3, 1, 1))
        self.rates = nn.Linear(width, 2 * heads, bias=False)
        self.taps = nn.Parameter(torch.empty(3 * width, TAPS).uniform_(-0.5, 0.5))
        self.log_rates = nn.Parameter(torch.linspace(-5, 0, heads))  # The heads remember from a token to a few hundred.
        self.head_norm = nn.Parameter(torch.ones(width // heads))

    def mix(self, x: Tensor) -> Tensor:
        qkv = self.qkv(x)
        gate = self.gate(x).unflatten(2, (self.heads, -1))
        forgetting, beta = self.rates(x).float().chunk(2, 2)
        gates = -self.log_rates.exp() * F.softplus(forgetting), beta.sigmoid()
        if self.stock:
            qkv = F.silu(F.conv1d(F.pad(qkv.mT, (TAPS - 1, 0)), self.taps[:, None], groups=len(self.taps))).mT
            mixed = torch_delta_rule(*qkv.unflatten(2, (3, self.heads, -1)).unbind(2), *gates).float()
            return F.rms_norm(mixed, self.head_norm.shape, self.head_norm, self.eps) * F.silu(gate)
        qkv = tw.causal_conv(qkv, self.taps, activation="silu")
        mixed = tw.delta_rule(*qkv.unflatten(2, (3, self.heads, -1)).unbind(2), *gates, normalize=True)
        return tw.rms_norm(mixed, self.head_norm, eps=self.eps, gate=gate)

    def forward(self, x: Tensor, *_: object) -> tuple[Tensor, Tensor | float]:
        x = x + self.project(self.mix(self.mixer_norm(x)).flatten(2))
        update = self.mlp(self.mlp_norm(x))
        return (x + update[0], update[1]) if isinstance(update, tuple) else (x + update, 0.0)
