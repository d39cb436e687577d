"""A value that the host will read later, without then waiting for the work that was queued after it."""

import torch
from torch import Tensor


class Readback:
    def __init__(self, x: Tensor) -> None:
        self._copy = x.detach().to("cpu", non_blocking=x.is_cuda, copy=True)
        self._copied = torch.cuda.current_stream(x.device).record_event() if x.is_cuda else None

    def on_host(self) -> Tensor:
        if self._copied is not None:
            self._copied.synchronize()
        return self._copy
