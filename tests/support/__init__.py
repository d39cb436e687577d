import os

import pytest
import torch

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
if DEVICE.type == "cpu":  # must be set before Triton is first imported
    os.environ.setdefault("TRITON_INTERPRET", "1")


def slow(*cases):
    """Cases for `parametrize` that are left to `make test-all`."""
    return [pytest.param(*x if isinstance(x, tuple) else [x], marks=pytest.mark.slow) for x in cases]


def randn(*shape, dtype=torch.bfloat16, grad=False):
    return torch.randn(shape, device=DEVICE).to(dtype).requires_grad_(grad)


def offsets_of(*sizes, dtype=torch.int32):
    return torch.tensor([0, *sizes]).cumsum(0).to(DEVICE, dtype)


def gradients(out, *inputs, seed=3):
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(seed)).to(out)
    return torch.autograd.grad(out, inputs, grad)


def identical(left, right):
    """Two sequences of tensors hold the same values."""
    return all(torch.equal(x, y) for x, y in zip(left, right, strict=True))


def relative_error(result, expected):
    return ((result.double() - expected.double()).norm() / expected.double().norm()).item()
