"""The command: runs the rows that are asked for and reports them."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import torch
import typer

from tilewright.cli import console as shared
from tilewright.cli.bench import attention, chart, gemm, layer, models, sparse
from tilewright.cli.bench.contest import OURS, Result, measure
from tilewright.cli.console import console

ROWS = attention.ROWS | gemm.ROWS | layer.ROWS | sparse.ROWS | models.ROWS


def bench(
    filters: Annotated[list[str] | None, typer.Argument(help="Run the cases whose names contain any of these.")] = None,
    json_file: Annotated[Path | None, typer.Option("--json", help="Also write the results to this file.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Also draw the ratios into this picture.")] = None,
    backend: Annotated[str | None, typer.Option(help="Force hopper or portable.")] = None,
    without: Annotated[list[str] | None, typer.Option(metavar="PEER", help="Leave out a peer.")] = None,
    only_list: Annotated[bool, typer.Option("--list", help="Print the cases' names and stop.")] = False,
) -> None:
    """Check each case against the reference, then time it beside its peers."""
    names, results = shared.matching(ROWS, filters), []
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
            results.append(measure(name, ROWS[name], backend, without or ()))
            console.print(f"{name:{width}}  {describe(results[-1])}", soft_wrap=True)
        except (torch.OutOfMemoryError, ValueError) as error:  # too large for this GPU, or it cannot run here
            console.print(f"{name:{width}}  skipped: {str(error).split('. ')[0]}", soft_wrap=True)
        write(json_file, results)
    if missing := sorted({peer for result in results for peer in result.missing}):
        console.print(f"Peers that were missing, and may be faster: {', '.join(missing)}", soft_wrap=True)
    if plot:
        chart.draw(plot, results, shared.describe_machine())
    raise typer.Exit(0 if all(result.accurate for result in results) else 1)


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
