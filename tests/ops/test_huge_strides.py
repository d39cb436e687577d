"""Small views whose offsets pass 2^31 elements. On the CPU their buffer is never touched, so it takes no memory."""

import pytest
import torch

from tests.support import DEVICE, randn
from tests.support.calls import call_of, every_operation

pytestmark = pytest.mark.xdist_group("huge")
ROOM = 2**22  # bytes between the tensors' first elements


@pytest.fixture
def buffer():
    try:
        return torch.empty(4 * 2**31 + 16 * ROOM, dtype=torch.uint8, device=DEVICE)
    except RuntimeError:
        pytest.skip("needs 9 GB")


def spread_out(x, axis, buffer, number):
    """A copy whose last index along `axis` lies past 2^31. Each `number` starts at another place."""
    x = x.int() if x.dtype == torch.int64 else x
    if -axis > x.ndim or x.shape[axis] < 2:
        return x
    strides = list(x.contiguous().stride())
    strides[axis] = (2**31 // (x.shape[axis] - 1) // 64 + 1) * 64
    view = buffer[number * ROOM :].view(x.dtype).as_strided(x.shape, strides)
    view.data.copy_(x.detach())  # the views share a version counter
    return view.detach().requires_grad_(x.requires_grad)


@pytest.mark.slow
@pytest.mark.parametrize("axis", [-4, -3, -2, -1])
@every_operation
def test_any_axis_may_pass_two_to_the_31(name, axis, kernels, buffer):
    def both_passes(*tensors):
        out = function(*tensors[1:])
        return out, *torch.autograd.grad(out, [x for x in tensors[1:] if x.requires_grad], tensors[0])

    function, inputs = call_of(name)
    compact = [randn(*function(*inputs).shape), *inputs]
    spread = [spread_out(x, axis, buffer, number) for number, x in enumerate(compact)]
    assert all(torch.equal(x, y) for x, y in zip(spread, compact, strict=True))
    torch.testing.assert_close(both_passes(*spread), both_passes(*compact), rtol=2**-7, atol=2**-7)
