"""Benchmark rows for running beside a collective, whose kernel holds some SMs. The peer is the same call alone."""

import dataclasses
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tilewright.cli.bench import attention, gemm
from tilewright.cli.bench.contest import Contest, Prepare
from tilewright.runtime.torch_compat import keep_gpu_busy

HELD = 16


def beside(build: Callable[[], Contest]) -> Contest:
    from tilewright.cli.bench.holder import hold_kernel

    row, side = build(), torch.cuda.Stream()
    flag = torch.zeros((), dtype=torch.int32, device="cuda")
    turns = itertools.count(1)

    def holding(sms: int) -> Prepare:
        def run(call: Callable[[], Any]) -> Any:
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                hold_kernel[(sms,)](flag, turn := next(turns), num_warps=32)
            keep_gpu_busy(20_000)  # so that the holder starts first
            result = call()
            flag.fill_(turn)
            return result

        return lambda: partial(run, row.ours())

    return dataclasses.replace(row, ours=holding(HELD), peers={"alone": holding(0)}, checked=row.ours)


ROWS: dict[str, Callable[[], Contest]] = {
    "beside/linear": partial(beside, gemm.ROWS["matmul/forward/16384x14336x4096"]),
    "beside/grouped": partial(beside, gemm.ROWS["grouped/forward/64-experts-131072x2048x2048"]),
    "beside/attention": partial(beside, attention.ROWS["attention/forward/plain-8192"]),
    "beside/attention-backward": partial(beside, attention.ROWS["attention/backward/plain-8192"]),
}
