"""`tilewright tune`."""

import dataclasses
import itertools

import torch

import tilewright as tw
from tilewright.cli import console as shared
from tilewright.cli import timing
from tilewright.cli.console import console
from tilewright.core import tuning
from tilewright.runtime.integers import round_up
from tilewright.runtime.target import Target, target_of

NOISE = 1.03  # A raster group must win by more than this to replace the built-in one.
LARGEST_ERROR = {torch.bfloat16: 4e-3, torch.float32: 1e-5}  # relative to the reference, in norm


def tune() -> None:
    """Measure every matmul tiling on this GPU, and keep the results for later calls."""
    target = target_of(shared.device())
    backends = shared.kernel_backends(None)
    console.print(shared.describe_machine())
    if target is None or target.interpreted or not backends:
        console.print("No GPU that runs the kernels was found, so there is nothing to tune.")
        return
    path = tuning.user_table(target.name)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        shared.fail(f"cannot create {path.parent}: {error.strerror}; TILEWRIGHT_CACHE_DIR chooses another folder")
    shared.check_writable("the table's folder", path.with_suffix(".draft"))
    kinds = [(name, torch.bfloat16) for name in backends] + [("portable", torch.float32)]
    entries: tuning.Entries = {}
    for (backend, dtype), layout in shared.progress(list(itertools.product(kinds, ("nt", "nn", "tn", "tt"))), "Tuning"):
        key, records = search(target, backend, dtype, layout)
        entries[key] = records
        speeds = ", ".join(f"{record['rows']}x{record['columns']} {record['tflops']:.0f}" for record in records)
        console.print(f"{key}: {speeds} TFLOP/s", soft_wrap=True)
    console.print(f"Wrote {tuning.save(target.name, entries)}", soft_wrap=True)


def search(target: Target, backend: str, dtype: torch.dtype, layout: str) -> tuple[str, list[dict[str, float]]]:
    """Finds each tile shape's best raster group and speed, on a product that fills every wave."""
    from tilewright.ops.gemm import candidates

    loop = candidates.main_loop(backend)
    m = round_up(64 * target.sms, 256)
    n = 8192
    k = 4096 if dtype.itemsize == 2 else 512
    generator = torch.Generator(target.device).manual_seed(0)

    def operand(rows: int, columns: int, transposed: bool) -> torch.Tensor:
        shape = (columns, rows) if transposed else (rows, columns)
        values = torch.randn(shape, generator=generator, device=target.device, dtype=dtype)
        return values.T if transposed else values

    a, b = operand(m, k, layout[0] == "t"), operand(k, n, layout[1] == "t")
    with tw.backend("reference"):
        expected = tw.matmul(a, b, out_dtype=torch.float32)
    calls = {tiling: candidates.bind(loop, tiling, a, b) for tiling in candidates.legal(loop, target, dtype)}
    for tiling, call in calls.items():
        error = ((call() - expected).norm() / expected.norm()).item()
        if not error < LARGEST_ERROR[dtype]:
            shared.fail(f"{backend} computes wrong results with {tiling} (error {error:.2g}); no table was written")
    times = {c: x.device for c, x in timing.side_by_side(dict(calls), rounds=6, round_ms=5.0).items()}
    measured = []
    for usual in loop.built_in(target, dtype):
        best = min((c for c in times if (c.tile_m, c.tile_n) == (usual.tile_m, usual.tile_n)), key=times.__getitem__)
        best = best if times[best] * NOISE < times[usual] else usual
        measured.append(dataclasses.replace(best, tflops=round(2 * m * n * k / times[best] / 1e9, 1)))
    return candidates.table_key(backend, a, b), [tiling.record() for tiling in measured]
