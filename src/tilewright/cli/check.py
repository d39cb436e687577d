"""`tilewright check`."""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Annotated

import torch
import typer

from tilewright.cli import console as shared
from tilewright.cli.console import console
from tilewright.core.dispatch import BuildError, failed_build
from tilewright.runtime.target import interpreting
from tilewright.verify.accuracy import failures
from tilewright.verify.cases import CASES

DID_NOT_BUILD = "It does not build"


def check(
    context: typer.Context,
    filters: Annotated[list[str] | None, typer.Argument(help="Run the cases whose names contain any of these.")] = None,
    every: Annotated[bool, typer.Option("--all", help="Run every case, not only one for each kernel.")] = False,
    backend: Annotated[str | None, typer.Option(help="Check only hopper, ampere or portable.")] = None,
    as_chip: shared.Chip = None,
) -> None:
    """Verify the kernels on this machine against the float64 reference, forward and backward."""
    shared.run_as(context, as_chip)
    start = time.perf_counter()
    device = shared.device()
    backends = shared.kernel_backends(backend)
    names = shared.matching(CASES, filters)
    console.print(shared.describe_machine())
    if not backends:
        cause = "No GPU was found" if device.type == "cpu" else "The kernels cannot run on this GPU"
        console.print(
            f"{cause}, so only the reference is checked. TRITON_INTERPRET=1 would check the portable kernels."
        )
    slow = device.type == "cpu" or interpreting()
    cases = [
        CASES[name]
        for name in names
        if (every or filters or CASES[name].essential) and not (slow and CASES[name].large)
    ]
    runs = [(case.name, name) for case in cases for name in backends or ["reference"] if case.serves(name, device)]
    if not runs:
        shared.fail("none of these cases can run on this machine")
    failed, unbuilt = 0, set()
    workers = 1 if slow else _workers(len(runs))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        results = pool.map(_run, runs) if workers > 1 else map(_run, runs)
        for (case, name), problems in zip(shared.progress(runs, "Checking"), results, strict=True):
            failed += bool(problems)
            unbuilt |= {name for problem in problems if problem.startswith(DID_NOT_BUILD)} - {"portable"}
            console.print(f"{'FAILED' if problems else 'ok':6} {name:9} {case}", style="red" if problems else None)
            for problem in problems:
                console.print(f"       {problem}", soft_wrap=True)
    for name in sorted(unbuilt):
        console.print(failed_build(name), style="red", soft_wrap=True)
    console.print(f"{len(runs) - failed} passed, {failed} failed, in {time.perf_counter() - start:.0f} s")
    raise typer.Exit(1 if failed else 0)


def _workers(runs: int) -> int:
    """Nearly all of the time goes into compiling, which processes can share. Each needs its own room on the GPU."""
    free_bytes, _ = torch.cuda.mem_get_info()
    return max(1, min(runs // 4, os.cpu_count() or 1, free_bytes // 2**32, 8))


def _run(run: tuple[str, str]) -> list[str]:
    try:
        return failures(CASES[run[0]], run[1], shared.device())
    except BuildError as error:
        return [f"{DID_NOT_BUILD}: {error.__cause__!r}"]
    except Exception as error:  # one case that fails should not hide the state of the others
        return [f"{type(error).__name__}: {error}"]
