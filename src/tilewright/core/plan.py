"""The launch cache: work out an operation once for its tensors' shapes, and replay it.

A backend function runs on *stand-ins*, meta tensors with the real ones' shapes, strides and alignment. It may take any
view of them, and asks its `Plan` for memory, copies and launches. Later calls with tensors of the same description
only allocate, fill in addresses and launch.
"""

import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.core.arguments import Constant, misalignment
from tilewright.core.integers import round_up
from tilewright.core.launch import Launch, same_kind
from tilewright.core.target import Target

Step = Callable[[list[Any]], None]

_HOLDS_NONE = -1  # a run has one slot more than it fills
_thread = threading.local()


class Plan:
    def __init__(self, target: Target, tensors: Sequence[Tensor | None]) -> None:
        self.target = target
        self.config: dict[str, Any] = {}  # for `explain`
        self.memo: dict[Any, Any] = {}  # for tables that several launches can share
        self._counters: list[Tensor] = []
        self._steps: list[Step] = []
        self._roots: list[Tensor | None] = []  # a stand-in for each slot: the inputs, then the allocations
        self._last_use: dict[int, int] = {}
        self.inputs = [self._stand_in(tensor) for tensor in tensors]

    def empty(self, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None) -> Tensor:
        root = torch.empty(tuple(shape), dtype=dtype, device="meta")
        if strides is not None:
            root = torch.empty_strided(tuple(shape), tuple(strides), dtype=dtype, device="meta")
        slot, size, steps, new = len(self._roots), tuple(root.shape), root.stride(), _allocator(self.target.device)

        def allocate(slots: list[Any]) -> None:
            slots[slot] = new(size, steps, dtype)

        self._roots.append(root)
        self._steps.append(allocate)
        return root

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        root = self.empty(shape, dtype)
        self.call(Tensor.zero_, root)
        return root

    def counter(self) -> Tensor:
        """An int32 that is 0 at the start of each run. Several share one allocation, and so one fill."""
        if not self._counters:
            self._counters = list(self.zeros([8, 4], torch.int32))
        return self._counters.pop()[:1]

    def copy(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A row-major copy whose rows start on 16-byte boundaries."""
        dtype = dtype or tensor.dtype
        *leading, width = tensor.shape
        padded = self.empty((*leading, round_up(width, 16 // dtype.itemsize)), dtype).narrow(-1, 0, width)
        self.call(Tensor.copy_, padded, tensor)
        return padded

    def call(self, function: Callable[..., object], *arguments: Any) -> None:
        """Run PyTorch code on the real tensors. It has to write its result into one of them."""
        resolve = self._resolver(arguments)

        def step(slots: list[Any]) -> None:
            function(*resolve(slots))

        self._steps.append(step)

    def launch(self, kernel: Any, programs: int, *arguments: Any, **options: Any) -> None:
        """Grids have one axis, because the other two stop at 65,535."""
        if programs == 0:
            return
        if self.target.interpreted:
            self.call(kernel[(programs,)], *arguments)
        else:
            self._steps.append(Launch(kernel, programs, arguments, options, self.target, self._locate))

    def finish(self, results: Any) -> None:
        """Name what a run returns. Every other allocation is freed after its last use."""
        self._results = self._resolver(results)
        recorded, self._steps = self._steps, []
        for index, step in enumerate(recorded):
            self._steps.append(step)
            spent = [slot for slot, last in self._last_use.items() if last == index and slot >= len(self.inputs)]
            if spent and index + 1 < len(recorded):
                self._steps.append(_dropping(spent))
        self._allocations = [None] * (len(self._roots) - len(self.inputs) + 1)
        self._gpu = self.target.device.index if self.target.device.type == "cuda" else None

    def run(self, tensors: Sequence[Tensor | None]) -> Any:
        if self._gpu is not None:
            if torch._C._cuda_getDevice() != self._gpu:
                with torch.cuda.device(self._gpu):
                    return self.run(tensors)
            if getattr(_thread, "gpu", None) != self._gpu:  # a new thread has no CUDA context until this
                torch.cuda.set_device(self._gpu)
                _thread.gpu = self._gpu
        slots = [*tensors, *self._allocations]
        for step in self._steps:
            step(slots)
        return self._results(slots)

    def _stand_in(self, tensor: Tensor | None) -> Tensor | None:
        if tensor is not None:
            offset = tensor.data_ptr() % 16 // tensor.element_size()
            span = sum(max(size - 1, 0) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
            storage = torch.empty(offset + span + 1, dtype=tensor.dtype, device="meta")
            tensor = storage.as_strided(tensor.shape, tensor.stride(), offset)
        self._roots.append(tensor)
        return tensor

    def _locate(self, view: Tensor) -> tuple[int, int]:
        storage = view.untyped_storage()
        for slot, root in enumerate(self._roots):
            if root is not None and root.untyped_storage() is storage:
                self._last_use[slot] = len(self._steps)
                start = misalignment(root) if slot < len(self.inputs) else 0
                return slot, int(view.storage_offset()) * view.element_size() - start
        raise RuntimeError("a plan may use views of its inputs and of its own allocations, and no other tensor")

    def _resolver(self, value: Any) -> Callable[[list[Any]], Any]:
        """A function that rebuilds `value` with real tensors in place of the stand-ins."""
        if isinstance(value, tuple):
            whole = [self._slot_of(item) for item in value]
            if type(value) is tuple and len(whole) > 1 and None not in whole:
                return operator.itemgetter(*whole)
            parts = [self._resolver(item) for item in value]
            return lambda slots: same_kind(value, [part(slots) for part in parts])
        if not isinstance(value, Tensor):
            plain = value.value if isinstance(value, Constant) else value
            if isinstance(plain, int) and not isinstance(plain, bool):
                plain = int(plain)
            return lambda slots: plain
        slot, offset = self._locate(value)
        if self._slot_of(value) is not None:
            return operator.itemgetter(slot)
        shape, strides, elements = value.shape, value.stride(), offset // value.element_size()
        return lambda slots: slots[slot].as_strided(shape, strides, slots[slot].storage_offset() + elements)

    def _slot_of(self, value: Any) -> int | None:
        """The slot that holds `value` as it stands, if one does."""
        if not isinstance(value, Tensor):
            return _HOLDS_NONE if value is None else None
        slot, offset = self._locate(value)
        root = self._roots[slot]
        whole = root is not None and (root.shape, root.stride(), 0) == (value.shape, value.stride(), offset)
        return slot if whole else None


def _allocator(device: torch.device) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]:
    """The function that Inductor's code allocates with: it skips the dispatcher, and uses the current device."""
    direct = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}", None)
    return direct or (lambda size, steps, dtype: torch.empty_strided(size, steps, dtype=dtype, device=device))


def _dropping(spent: list[int]) -> Step:
    def drop(slots: list[Any]) -> None:
        for slot in spent:
            slots[slot] = None

    return drop
