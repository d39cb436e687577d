"""The command: runs the rows that are asked for and reports them."""

import dataclasses
import json
import os
import statistics
from pathlib import Path
from typing import Annotated

import torch
import typer

from tilewright.cli import console as shared
from tilewright.cli.bench import (
    ampere,
    attention,
    chart,
    collective,
    distributed,
    fp8,
    functions,
    gemm,
    generation,
    layer,
    models,
    recurrent,
    sparse,
    sweep,
)
from tilewright.cli.bench.contest import OURS, Result, measure
from tilewright.cli.console import console

ROWS = (
    attention.ROWS
    | gemm.ROWS
    | layer.ROWS
    | recurrent.ROWS
    | sparse.ROWS
    | collective.ROWS
    | ampere.ROWS
    | generation.ROWS
    | functions.ROWS
    | fp8.ROWS
    | models.ROWS
)


def bench(
    context: typer.Context,
    filters: Annotated[list[str] | None, typer.Argument(help="Run the cases whose names contain any of these.")] = None,
    json_file: Annotated[Path | None, typer.Option("--json", help="Also write the results to this file.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Also draw the ratios into this picture.")] = None,
    backend: Annotated[str | None, typer.Option(help="Force hopper, ampere or portable.")] = None,
    as_chip: shared.Chip = None,
    swept: Annotated[bool, typer.Option("--sweep", help="Time shapes drawn over what real models use.")] = False,
    seed: Annotated[int, typer.Option(help="Which shapes --sweep draws.")] = 0,
    without: Annotated[list[str] | None, typer.Option(metavar="PEER", help="Leave out a peer.")] = None,
    only_list: Annotated[bool, typer.Option("--list", help="Print the cases' names and stop.")] = False,
) -> None:
    """Check each case against the reference, then time it beside its peers.

    Under torchrun, the cases are those of ring and Ulysses attention and of split experts.
    """
    shared.run_as(context, as_chip)
    rows = sweep.rows(seed) if swept else ROWS
    if distributed.is_launched():
        rows = distributed.ROWS
        if torch.cuda.is_available() and not only_list:
            context.with_resource(distributed.process_group())
        if os.environ["RANK"] != "0":
            console.quiet, json_file, plot = True, None, None
    names = shared.matching(rows, filters)
    results = []
    shared.check_writable("--json", json_file)
    chart.check_drawable(plot)
    if backend:
        shared.kernel_backends(backend)
    if only_list or not torch.cuda.is_available():
        if not only_list:
            console.print("No GPU was found, so nothing is timed or drawn. On one, these cases would run:")
        console.print("\n".join(names), soft_wrap=True)
        write(json_file, [])
        return
    console.print(shared.describe_machine())
    width = max(map(len, names))
    console.print(
        f"{'case':{width}}  ratio  {OURS:>10}  peers (TFLOP/s unless a time is shown)", style="bold", soft_wrap=True
    )
    for name in shared.progress(names, "Timing"):
        try:
            results.append(measure(name, rows[name], backend, without or ()))
            console.print(f"{name:{width}}  {describe(results[-1])}", soft_wrap=True)
        except (torch.OutOfMemoryError, ValueError) as error:  # too large for this GPU, or it cannot run here
            console.print(f"{name:{width}}  skipped: {str(error).split('. ')[0]}", soft_wrap=True)
        write(json_file, results)
    for series in dict.fromkeys(x.name.split("/")[1] for x in results) if swept else ():
        summarise(series, [x for x in results if x.name.startswith(f"sweep/{series}/")])
    if missing := sorted({peer for result in results for peer in result.missing}):
        console.print(f"Peers that were missing, and may be faster: {', '.join(missing)}", soft_wrap=True)
    if plot:
        chart.draw(plot, results, shared.describe_machine())
    raise typer.Exit(0 if all(result.accurate for result in results) else 1)


def summarise(kind: str, results: list[Result]) -> None:
    if ratios := sorted((x.ratio, x.name) for x in results if x.ratio):
        mean = statistics.geometric_mean(ratio for ratio, _ in ratios)
        console.print(f"{kind}: a geometric mean of {mean:.2f} over {len(ratios)} shapes. The worst:", style="bold")
        console.print("\n".join(f"  {ratio:.2f}  {name}" for ratio, name in ratios[:3]), soft_wrap=True)


def describe(result: Result) -> str:
    if not result.accurate:
        return f"WRONG: the relative error is {result.error:.2g}, so it was not timed"

    def speed(who: str) -> str:
        time = result.milliseconds[who]
        if result.flop:
            return f"{result.flop / time / 1e9:.0f}"
        return f"{time * 1e3:.1f} us" if time < 10 else f"{time:.1f} ms"

    peers = [f"{who} {speed(who)}" for who in result.milliseconds if who != OURS]
    peers += [f"{who} refused" for who in result.refused]
    memory = ", ".join(f"{who} {size / 2**20:.0f}" for who, size in result.memory_bytes.items())
    host = ", ".join(f"{who} {time * 1e3:.0f}" for who, time in result.host_milliseconds.items())
    ratio = "    -" if result.ratio is None else f"{result.ratio:5.2f}"
    rest = filter(None, [", ".join(peers), host and f"host us: {host}", memory and f"MiB: {memory}", result.remark])
    return f"{ratio}  {speed(OURS):>10}  {'; '.join(rest)}"


def write(path: Path | None, results: list[Result]) -> None:
    if path is not None:
        rows = [dataclasses.asdict(x) | {"ratio": x.ratio, "error": min(x.error, 1e30)} for x in results]
        path.write_text(json.dumps({"machine": shared.machine(), "cases": rows}, indent=1) + "\n")
