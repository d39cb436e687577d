"""Launches that hold several small, independent problems. Each has a run of the programs to itself.

A problem is a named tuple with a `run` and a `config`. `run(problem, program, programs, CONFIG)` is told the index of
its program among the problem's own, and their number.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl

from tilewright.runtime.plan import Plan
from tilewright.runtime.triton_compat import count_of


class Launcher:
    def __init__(self, plan: Plan, kernel: Any) -> None:
        """The kernel only calls `run_own`. It is a family's own so that a profile shows that family's name."""
        self.plan, self._kernel = plan, kernel
        self._waiting: dict[Any, list[tuple[Any, int]]] | None = None

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """The problems inside share a launch, as far as they agree in its options."""
        self._waiting = waiting = dict[Any, list[tuple[Any, int]]]()
        yield
        self._waiting = None
        for options, some in waiting.items():
            self._launch(some, **dict(options))

    def add(self, problem: Any, programs: int, **options: Any) -> None:
        if self._waiting is None:
            self._launch([(problem, programs)], **options)
        else:
            self._waiting.setdefault(tuple(options.items()), []).append((problem, programs))

    def _launch(self, some: list[tuple[Any, int]], **options: Any) -> None:
        problems, programs = zip(*some, strict=True)
        self.plan.launch(self._kernel, sum(programs), problems, programs, **options)


@triton.jit
def run_own(problems: tl.tuple, programs: tl.tuple) -> None:
    program = tl.program_id(0)
    for i in tl.static_range(count_of(problems)):
        if (program >= 0) & (program < programs[i]):
            problems[i].run(problems[i], program, programs[i], problems[i].config)
        program -= programs[i]
