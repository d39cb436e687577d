"""Works out an operation's launches once for a kind of call, and writes them down as a Python function.

A backend function is straight-line code on `StandIn`s. It may take any view of them, and asks its `Plan` for memory,
copies and launches. `finish` gives a function of the sizes, which works out grids and strides and returns a function of
the tensors, which only allocates and launches. `Plan.source` shows both.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from torch import Tensor

from tilewright.runtime import counters, torch_compat
from tilewright.runtime.arguments import Double, Single, Stride, fixed
from tilewright.runtime.integers import round_up
from tilewright.runtime.lengths import Formula, Length, larger
from tilewright.runtime.stand_in import StandIn, can_flatten, dense_strides
from tilewright.runtime.target import Target

if TYPE_CHECKING:
    from tilewright.runtime.binary import Binary

T = TypeVar("T")
Run = Callable[..., Any]  # takes the tensors
# The most bytes that a plan which `pools` takes in one piece. Its buffers are then not reused, and beyond this size the
# host has time enough to allocate each.
LARGEST_POOL, ALIGNMENT = 2**28, 512
Bind = Callable[..., Run | None]  # takes `sizes_of` them, then the `numbers`; gives None if the plan does not fit


def sizes_of(tensors: Sequence[Tensor | None]) -> list[int]:
    return [number for x in tensors if x is not None for number in (*x.shape, *x.stride())]


class Plan:
    def __init__(
        self,
        target: Target,
        tensors: Sequence[Tensor | None],
        numbers: Sequence[float] = (),
        is_standby: bool = False,
        turn: int | None = None,
    ) -> None:
        """A standby takes the few kernels that give the same bits at every length. For `turn`, see `pick`."""
        self.target = target
        self.config: dict[str, Any] = {}  # `explain` shows this.
        self.source = ""
        self.binaries: list[Binary] = []
        self.is_standby, self.turn, self.turns = is_standby, turn, 1
        self.pools = False  # Whether the buffers that only kernels touch may share one allocation.
        self._builds_at_once = False
        self._formula = Formula()
        self._made: list[tuple[tuple[Any, ...], Any]] = []
        self._steps: list[str] = []
        self._roots: list[StandIn | None] = []  # for each slot: the inputs, then the allocations
        self._last_use: dict[int, int] = {}
        self._addressed: dict[int, int] = {}  # For each slot whose address is taken, the step that does so.
        self._scratch: dict[int, int] = {}  # For each allocation that is never needed as a tensor, its step.
        self._counters: dict[bool, Tensor] = {}
        self.inputs = [self._stand_in(tensor) for tensor in tensors]
        self.numbers = [self._formula.given(number) for number in numbers]

    def empty(self, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None) -> Tensor:
        root = StandIn(len(self._roots), dtype, tuple(shape), tuple(strides or dense_strides(shape)))
        allocate = self._formula.source(torch_compat.allocator(self.target.device))
        self._roots.append(root)
        self._scratch[root.slot] = len(self._steps)
        self._steps.append(f"t{root.slot} = {allocate}{self._formula.source((root.shape, root.strides, dtype))}")
        return cast(Tensor, root)

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        root = self.empty(shape, dtype)
        self.call(Tensor.zero_, root)
        return root

    def counter(self, needed: bool = True) -> Tensor:
        """See `counters`. One that is not needed is a null pointer, so that the same kernel serves."""
        if needed not in self._counters:
            source = self._formula.source
            root = StandIn(len(self._roots), torch.int32, (counters.SIZE,), (1,))
            found = f"{source(counters.counter)}({source(self.target.device)}, stream)"
            self._roots.append(root)
            self._steps.append(f"t{root.slot} = {found if needed else source(counters.NULL)}")
            self._counters[needed] = cast(Tensor, root)
        return self._counters[needed]

    def stamp(self) -> int:
        """A number that differs from run to run. A flag that is raised by writing it needs no clearing."""
        self._steps.append(f"stamp = {self._formula.source(counters.stamp)}()")
        return Length(counters.stamp(), "stamp")

    def copy(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A row-major copy whose rows start on 16-byte boundaries."""
        dtype = dtype or tensor.dtype
        *leading, width = tensor.shape
        padded = self.empty((*leading, round_up(width, 16 // dtype.itemsize)), dtype).narrow(-1, 0, width)
        self.call(Tensor.copy_, padded, tensor)
        return padded

    def as_rows(self, tensor: Tensor) -> Tensor:
        """A matrix whose rows are the last axis. It is a copy only if it cannot be a view."""
        if tensor.ndim <= 2:
            return tensor[None] if tensor.ndim == 1 else tensor
        return (tensor if can_flatten(tensor, 0, tensor.ndim - 2) else self.copy(tensor)).flatten(0, tensor.ndim - 2)

    def once(self, make: Callable[..., T], tensor: Tensor, *more: Any) -> T:
        """`make(plan, tensor, *more)`, for a table or a copy that several launches can share."""
        key = (make, tensor, *more)
        if not any(known == key for known, _ in self._made):
            self._made.append((key, make(self, tensor, *more)))
        return next(made for known, made in self._made if known == key)

    def pick(self, chosen: T, every: Sequence[T]) -> T:
        """`chosen`, which follows from the sizes. A rehearsal plans again and again, with `every` choice in turn."""
        if self.turn is None or not self.is_standby:
            return chosen
        self.turns = max(self.turns, len(every))
        return every[self.turn % len(every)]

    @contextlib.contextmanager
    def building_at_once(self) -> Iterator[None]:
        """Compiles each launch as it is made, for a backend that must hear from the compiler before it plans on.

        A rehearsal never waits for that.
        """
        self._builds_at_once = self.turn is None
        try:
            yield
        finally:
            self._builds_at_once = False

    def call(self, function: Callable[..., object], *arguments: Any) -> None:
        """Run PyTorch code on the real tensors. It has to write its result into one of them, and capture no size."""
        self._steps.append(self._formula.source(function) + self._real(arguments))

    def launch(self, kernel: Any, programs: int, *arguments: Any, **options: Any) -> None:
        """Grids have one axis, because the other two stop at 65,535."""
        from tilewright.runtime import launch  # imports Triton

        if programs == 0:
            return
        if programs >= 2**31:
            raise ValueError(f"the problem needs {programs} tiles, and a launch takes fewer than 2^31")
        if self.target.interpreted:
            return self.call(launch.interpret, kernel, programs, *arguments)
        source = self._formula.source
        prepared = launch.Launch(kernel, arguments, options, self.target)
        if self._builds_at_once:
            prepared.binary.build()
        self.binaries.append(prepared.binary)
        values, slots = "", set()
        for x in prepared.values:
            if isinstance(x, launch.Encoded):
                address = self._address(x.descriptor.base)
                shape = x.descriptor.shape
                strides = x.descriptor.strides
                values += f"{source(x.encode)}({address}, {source(shape)}, {source(strides)}), "
            else:
                values += f"{self._address(x) if isinstance(x, StandIn) else source(x)}, "
            view = x.descriptor.base if isinstance(x, launch.Encoded) else x
            slots |= {view.slot} if isinstance(view, StandIn) else set()
        self._last_use |= dict.fromkeys(slots, len(self._steps))
        self._steps.append(f"{source(prepared)}.start({source(programs)}, stream, ({values}))")

    def finish(self, results: Any) -> Bind:
        """Takes what a run returns. Every other allocation is freed after its last use."""
        formula = self._formula
        returned = self._real(results)
        enter = formula.source(torch_compat.stream_getter(self.target.device))
        body = [f"stream = {enter}()", *(self._pool() if self.pools else ())]
        spent = defaultdict[int, list[str]](list)
        for slot, last in self._last_use.items():
            spent[last] += [f"del t{slot}"] if slot >= len(self.inputs) else []
        for index, step in enumerate(self._steps):
            body += [step, *spent[index]]
        tensors = ", ".join(f"t{slot}" for slot in range(len(self.inputs)))
        lines = [*formula.lines, f"def run({tensors}):", *(f"    {line}" for line in [*body, f"return {returned}"])]
        self.source = "\n    ".join([f"def bind({', '.join(formula.inputs)}):", *lines, "return run"])
        exec(compile(self.source, "<tilewright plan>", "exec"), formula.objects)
        return cast(Bind, formula.objects["bind"])

    def _pool(self) -> list[str]:
        """Replaces those buffers' allocations by places in a single one, and gives the lines that make it."""
        source, starts, size = self._formula.source, {}, 0
        for slot in self._scratch:
            root = cast(StandIn, self._roots[slot])
            extent = 1 + sum((length - 1) * step for length, step in zip(root.shape, root.strides, strict=True))
            starts[slot], size = size, size + round_up(larger(extent, 0) * root.dtype.itemsize, ALIGNMENT)
        if not starts or size > LARGEST_POOL:
            return []
        for slot, start in starts.items():
            self._steps[self._scratch[slot]] = ""
            self._last_use.pop(slot, None)
            if slot in self._addressed:
                self._steps[self._addressed[slot]] = f"a{slot} = start + {source(start)}"
        allocate = source(torch_compat.allocator(self.target.device))
        return [f"pool = {allocate}{source(((size,), (1,), torch.uint8))}", "start = pool.data_ptr()"]

    def _stand_in(self, tensor: Tensor | None) -> Tensor | None:
        root = None
        if tensor is not None:
            shape, strides = (tuple(map(self._formula.given, x)) for x in (tensor.shape, tensor.stride()))
            root = StandIn(len(self._roots), tensor.dtype, shape, strides, misalignment=tensor.data_ptr() % 16)
        self._roots.append(root)
        return cast(Tensor | None, root)

    def _address(self, view: Any) -> str:
        if view.slot not in self._addressed:
            self._addressed[view.slot] = len(self._steps)
            self._steps.append(f"a{view.slot} = t{view.slot}.data_ptr()")
        offset = self._formula.source(view.offset * view.element_size())
        return f"a{view.slot}" + ("" if offset == "(0)" else f" + {offset}")

    def _real(self, value: Any) -> str:
        """An expression for `value`, with real tensors and numbers in place of those that stand for them."""
        source = self._formula.source
        if isinstance(value, tuple):
            items = f"({''.join(f'{self._real(item)}, ' for item in value)})"
            return items if type(value) is tuple else source(type(value)) + items
        if isinstance(value, Tensor):
            raise RuntimeError("a plan may use views of its inputs and of its own allocations, and no other tensor")
        if isinstance(value, Length):
            return f"{source(type(value))}({value.name})" if isinstance(value, (Stride, Single, Double)) else value.name
        if not isinstance(value, StandIn):
            return source(fixed(value))
        self._last_use[value.slot] = len(self._steps)
        self._scratch.pop(value.slot, None)
        name = f"t{value.slot}"
        root = self._roots[value.slot]
        assert root is not None
        if value.dtype != root.dtype:
            name += f".view({source(value.dtype)})"
        if (value.shape, value.strides, value.offset) != (root.shape, root.strides, 0):
            start = f"{name}.storage_offset() + {source(value.offset)}"
            name += f".as_strided({source(value.shape)}, {source(value.strides)}, {start})"
        return name
